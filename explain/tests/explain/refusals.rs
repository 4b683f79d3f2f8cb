//! Files that are something else, damaged, or built to do harm.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::*;

fn refusal(file: &[u8]) -> String {
    Recording::read(file).unwrap_err().to_string()
}

fn snapshot() -> Vec<u8> {
    let mut job = Job::default();
    job.reserve(GIB, 0, 0);
    let first = job.alloc(MIB, "train.py:7:main model.py:40:forward");
    job.alloc(5000, "train.py:8:main");
    job.free(first);
    job.fail(GIB, MIB, "train.py:9:main");
    job.pickle()
}

#[test]
fn another_kind_of_file_is_named() {
    let cases: [(&[u8], &str); 6] = [
        (b"\x80\x04\x8c\x02os\x8c\x06system\x93\x8c\x04true\x85R.", "it names os.system; nothing in it was run"),
        (b"\x80\x02ccollections\nOrderedDict\n)R.", "it names collections.OrderedDict"),
        (b"PK\x03\x04archive/data.pkl", "checkpoint from torch.save"),
        (b"\x80\x04}\x8c\x01aK\x01s.", "neither segments nor device_traces"),
        (br#"{"model_type": "gpt2"}"#, "JSON with no traceEvents"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ];
    for (file, expected) in cases {
        assert!(refusal(file).contains(expected), "{}", refusal(file));
    }
}

#[test]
fn what_shows_too_little_is_named_with_what_to_record() {
    let timeline = "the profiler's memory timeline: save the same profile with export_chrome_trace";
    let cases = [
        ("[[17, 18], [[0, 0], [0, 4096]]]", timeline),
        ("[[-1, 1, 4096, 7], [18, 4, -4096, 7]]", timeline),
        ("[[], []]", timeline),
        ("<html>\n<head><title>GPU Memory Timeline HTML</title></head>", timeline),
        ("[  41][10:00:00:000001][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----\n", "rmm.enable_logging"),
        ("epoch 1, \"loss 0.5\nstate, action, reward\n", "text with no out-of-memory message"),
        ("{'loss': 0.5}\n", "text with no out-of-memory message"),
        ("", "the file is empty"),
    ];
    for (file, expected) in cases {
        assert!(refusal(file.as_bytes()).contains(expected), "{}", refusal(file.as_bytes()));
    }
}

#[test]
fn a_damaged_csv_still_gets_its_own_error() {
    let cases = [
        ("allocate,0x1,4096\nfree,0x1,4096\n", "line 1: there is no header"),
        ("Action,Size\nallocate,4096\n", "line 1: the header has no Pointer"),
        ("Action,Pointer\n", "line 1: the header has no Size"),
        ("title\n\"Action\";\"Pointer\";\"Size\"\nallocate;0x1;much\n", "line 3: \"much\" is no size"),
    ];
    for (file, expected) in cases {
        assert!(refusal(file.as_bytes()).contains(expected), "{}", refusal(file.as_bytes()));
    }
}

#[test]
fn pytorchs_plot_is_read_as_its_snapshot() {
    let files = json!([{ "name": "snapshot.pickle", "base64": "@" }]).to_string().replace("\":", "\": ");
    let files = files.replace('@', &base64::Engine::encode(&base64::prelude::BASE64_STANDARD, snapshot()));
    let page = format!("\n<!DOCTYPE html>\n<html><script>\nconst local_files = {files}\n</script>");
    assert_eq!(explain(page.as_bytes()).to_json(), explain(&snapshot()).to_json());
    assert!(refusal(&page.as_bytes()[..page.len() / 2]).contains("cut short"));
}

#[test]
fn a_file_that_is_cut_anywhere_says_so() {
    for whole in [snapshot(), profiler::sample(), gzipped(&snapshot()), profiler::zstd(&snapshot())] {
        for len in 4..whole.len() - 8 {
            assert!(refusal(&whole[..len]).contains("cut short"), "at {len}: {}", refusal(&whole[..len]));
        }
    }
}

#[test]
fn deep_nesting_is_refused() {
    let lists = [&b"\x80\x04"[..], &b"]".repeat(100_000), &b"a".repeat(99_999), b"."].concat();
    let tuples = [&b"\x80\x04N"[..], &[0x85; 100_000], b"."].concat();
    let marks = [&b"\x80\x04"[..], &[b'('; 100_000]].concat();
    assert!([lists, tuples, marks].iter().all(|file| refusal(file).contains("nested too deeply")));
    assert!(Recording::read(&[&br#"{"traceEvents":[{"args":{"x":"#[..], &[b'['; 100_000]].concat()[..]).is_err());
}

#[test]
fn a_pickle_that_refers_to_itself_over_and_over_is_refused() {
    // 20,000 times one segment, which has 20,000 times one block.
    let block = b"}\x94(\x8c\x04sizeK\x01\x8c\x05state\x8c\x06activeu";
    let segment =
        [&b"}\x94(\x8c\x0atotal_sizeK\x01\x8c\x06blocks]("[..], block, &b"h\x01".repeat(20_000), b"eu"].concat();
    let bomb = [&b"\x80\x04]("[..], &segment, &b"h\x00".repeat(20_000), b"e."].concat();
    assert!(refusal(&bomb).contains("expand"), "{}", refusal(&bomb));
    assert!(refusal(b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7f").contains("in one string"));
    assert!(refusal(b"\x80\x04Nr\xff\xff\xff\xff.").contains("out of order"));
}

#[test]
fn a_gzip_that_expands_without_end_is_refused() {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::best());
    std::io::Write::write_all(&mut encoder, &vec![b' '; 1 << 20]).unwrap();
    let file = [gzipped(br#"{"traceEvents":"#), encoder.finish().unwrap().repeat(10_000)].concat();
    assert!(refusal(&file).contains("expands to over"), "{}", refusal(&file));
}

#[test]
fn a_zstd_file_that_expands_without_end_or_is_damaged_is_refused() {
    // A frame with a window of 128 KiB, and blocks that each repeat a space that often.
    let spaces = [&b"\x28\xb5\x2f\xfd\x00\x38"[..], &b"\x02\x00\x10 ".repeat(100_000)].concat();
    let file = [profiler::zstd(br#"{"traceEvents":"#), spaces].concat();
    assert!(refusal(&file).contains("expands to over"), "{}", refusal(&file));
    let mut file = profiler::zstd(&profiler::sample());
    *file.last_mut().unwrap() ^= 1;
    assert!(refusal(&file).contains("checksum"));
}

proptest! {
    #![proptest_config(Config { cases: 1000, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    /// `fuzz/` does the same at length.
    #[test]
    fn no_damage_causes_a_panic(kind in 0..3usize, edits: Vec<(prop::sample::Index, u8)>) {
        let mut file = [profiler::sample, snapshot, || logs::sample().replace("GiB", "MiB").into_bytes()][kind]();
        for (place, byte) in edits.into_iter().take(2) {
            let place = place.index(file.len());
            file[place] = byte;
        }
        if let Ok(recording) = Recording::read(&file[..]) {
            let explanation = recording.explain();
            let rows_add_up = |device: &DeviceExplanation| device.holders.iter().map(|it| it.bytes).sum::<u64>() == device.peak_requested_bytes;
            prop_assert!(explanation.devices.iter().all(rows_add_up), "{}", recording.page(""));
        }
    }
}

#[test]
fn a_value_with_endless_broken_strings_is_refused() {
    let trace = format!(r#"{{"traceEvents":[{{"ph":"X","args":{{"x":["{}\q"]}}}}]}}"#, r#"\","#.repeat(200_000));
    assert!(Recording::read(trace.as_bytes()).is_err());
}

#[test]
fn a_log_in_json_is_no_csv_and_no_log_can_be_replayed() {
    let log = "{\"action\": \"connect\", \"address\": \"a\"}\ntorch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n";
    let recording = Recording::read(log.as_bytes()).unwrap();
    assert!(recording.trace(0).unwrap_err().to_string().contains("no allocations to replay"));
}
