//! `highwater replay`, run as a user does.
#![allow(clippy::unwrap_used, reason = "clippy does not know that the helpers are tests")]

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};

const MIB: u64 = 1 << 20;

/// Its peak is 96 MiB and 1,000 bytes, on line 4.
const TRACE: &str = "Action,Pointer,Size,Stream,Tag
allocate,0x1,67108864,0,scratch
allocate,0x2,1000,0,
allocate,0x3,33554432,0,weights
free,0x1,67108864,0,scratch
free,0x2,1000,0,
allocate,0x1,16777216,0,scratch
";

/// A folder of a test's own, with a trace in it.
struct Folder(PathBuf);

struct Outcome {
    code: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Folder {
    fn with(trace: impl AsRef<[u8]>) -> Self {
        let name = format!("replay-{}-{:?}", std::process::id(), std::thread::current().id());
        let folder = Self(PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name));
        fs::create_dir_all(&folder.0).unwrap();
        fs::write(folder.0.join("trace.csv"), trace).unwrap();
        folder
    }

    fn replay(&self, options: &str) -> Outcome {
        let mut command = Command::new(env!("CARGO_BIN_EXE_highwater"));
        command.current_dir(&self.0).args(["replay", "trace.csv"]).args(options.split_whitespace());
        let output = command.output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        Outcome { code: output.status.code(), stdout: text(output.stdout), stderr: text(output.stderr) }
    }

    #[track_caller]
    fn json(&self, options: &str) -> Value {
        let Outcome { code, stdout, stderr } = self.replay(&format!("--json {options}"));
        assert_eq!((code, &*stderr), (Some(0), ""));
        serde_json::from_str(&stdout).unwrap()
    }

    /// The text of `out.html`, and the data of its run.
    fn page(&self) -> (String, Value) {
        let page = fs::read_to_string(self.0.join("out.html")).unwrap();
        let data = page.split_once("application/json\">").unwrap().1.split_once("</script").unwrap().0;
        (page.clone(), serde_json::from_str::<Value>(data).unwrap()[0][0].take())
    }

    /// The actions in `out.pickle`, and the bytes of its segments.
    fn snapshot(&self) -> (Vec<String>, u64) {
        let bytes = fs::read(self.0.join("out.pickle")).unwrap();
        let file: Value = serde_pickle::from_slice(&bytes, Default::default()).unwrap();
        let actions = items(&file["device_traces"][0]).map(|event| event["action"].as_str().unwrap().to_owned());
        (actions.collect(), items(&file["segments"]).map(|segment| number(&segment["total_size"])).sum())
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        _ = fs::remove_dir_all(&self.0);
    }
}

fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().unwrap().iter()
}

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn one_pass_gives_the_peaks_and_no_warm_time() {
    let folder = Folder::with(TRACE);
    let report = folder.json("");
    let fields = ["version", "events", "peak_requested_bytes", "device_total_bytes", "pool", "warm_ns_per_event"];
    assert_eq!(json!(fields.map(|name| &report[name])), json!([1, 6, 96 * MIB + 1000, 80u64 << 30, "pages", null]));
    assert!((96 * MIB + 1024..=128 * MIB).contains(&number(&report["peak_reserved_bytes"])), "{report}");
    assert!(folder.replay("").stdout.contains("peak requested  96.0 MiB (100664296 bytes)"));
}

#[test]
fn later_passes_are_timed_and_call_no_driver() {
    let report = Folder::with(TRACE).json("--passes 4 --pool blocks");
    let passes: Vec<_> = items(&report["passes"]).collect();
    assert_eq!((passes.len(), &report["pool"]), (4, &json!("blocks")));
    assert!(number(&passes[0]["driver_calls"]) > 0 && passes[3]["driver_calls"] == 0, "{report}");
    let mut warm: Vec<_> = passes[1..].iter().map(|pass| pass["ns_per_event"].as_f64().unwrap()).collect();
    warm.sort_by(f64::total_cmp);
    assert_eq!(report["warm_ns_per_event"], warm[1]);
    let highest = passes.iter().map(|pass| number(&pass["peak_reserved_bytes"])).max();
    assert_eq!(report["overall_peak_reserved_bytes"].as_u64(), highest);
}

#[test]
fn with_a_lag_a_stream_keeps_its_memory_until_its_work_is_over() {
    // The second stream asks three events after the first stream's last kernel.
    let rows = "allocate,1,104857600,1\nfree,1,,1\nallocate,2,0,2\nfree,2,,2\nallocate,3,104857600,2\n";
    let folder = Folder::with(format!("Action,Pointer,Size,Stream\n{rows}"));
    let reserved = |options: &str| number(&folder.json(options)["peak_reserved_bytes"]) / MIB;
    assert_eq!(["", "--lag 0", "--lag 2", "--lag 3"].map(reserved), [100, 100, 100, 200]);

    let report = folder.json("--lag 3 --passes 2");
    assert_eq!(json!([report["lag"], report["violations"], report["warm_ns_per_event"]]), json!([3, [], null]));
    assert!(folder.replay("--lag 3").stdout.contains("violations      none"));
    assert!(folder.replay("--lag 3 --device cpu").stderr.contains("--lag needs a simulated device"));
}

#[test]
fn under_a_limit_pages_move() {
    let gaps = "allocate,1,41943040\nallocate,2,1\nallocate,3,41943040\nallocate,4,1\nfree,1,\nfree,3,\n";
    let report = Folder::with(format!("Action,Pointer,Size\n{gaps}allocate,5,73400320")).json("--limit 84MiB");
    assert!(number(&report["passes"][0]["pages_moved"]) > 0 && number(&report["peak_reserved_bytes"]) <= 84 * MIB);
}

#[test]
fn moves_on_a_simulated_card_are_priced_and_not_timed() {
    let gaps = "allocate,1,1073741824\nallocate,2,1\nallocate,3,1073741824\nallocate,4,1\nfree,1,\nfree,3,\n";
    let folder = Folder::with(format!("Action,Pointer,Size\n{gaps}allocate,5,2000000000"));
    let pass = &folder.json("--limit 2100MiB")["passes"][0];
    assert_eq!((number(&pass["pages_moved"]), &pass["move_ns"]), (954, &Value::Null));
    assert!(folder.replay("--limit 2100MiB").stdout.contains("which took    about 0.06 s, at an H200's price"));
}

#[test]
fn the_default_device_grows_with_the_trace_and_a_named_size_does_not() {
    let folder = Folder::with("Action,Pointer,Size\nallocate,1,500000000000\n");
    assert_eq!(folder.json("")["peak_requested_bytes"], 500_000_000_000u64);
    let Outcome { code, stderr, .. } = folder.replay("--device sim:24GiB");
    assert!(code == Some(1) && stderr.contains("24.0 GiB") && stderr.contains("at line 2"), "{stderr}");
}

#[test]
fn it_runs_on_a_real_device() {
    let report = Folder::with(TRACE).json("--device cpu");
    assert_eq!(json!([report["device"], report["peak_requested_bytes"]]), json!(["cpu", 96 * MIB + 1000]));
}

#[test]
fn running_out_gives_the_report_the_row_and_the_pictures() {
    let folder = Folder::with(TRACE);
    let Outcome { code, stdout, stderr } = folder.replay("--limit 80MiB --json --html out.html --snapshot out.pickle");
    assert_eq!(code, Some(1));
    for part in ["limit of 80.0 MiB", "scratch 64.0 MiB", "at line 4, in pass 1: allocate 33554432 bytes for weights"] {
        assert!(stderr.contains(part), "{stderr}");
    }
    let report: Value = serde_json::from_str(&stdout).unwrap();
    assert_eq!(json!([report["failure"]["line"], report["failure"]["cause"]]), json!([4, "limit"]));
    let ((actions, reserved), (_, page)) = (folder.snapshot(), folder.page());
    assert_eq!(actions[actions.len() - 2], "oom");
    assert_eq!(report["passes"][0]["end_reserved_bytes"], reserved);
    let view = &page["views"][0];
    assert_eq!(view["replay"], json!({ "room": ["limit", 80 * MIB], "stop": 2 }));
    assert!(stderr.contains(view["findings"][1]["text"].as_str().unwrap()), "{view}");
}

#[test]
fn bad_input_is_refused_with_its_cause() {
    let cases = [
        (format!("{TRACE}free,0x2,1,0,"), "", 1, "trace.csv: line 8: 0x2 is freed but not allocated"),
        (TRACE.to_owned(), "--limit 8gigs", 2, "8GiB"),
        (TRACE.to_owned(), "--passes 0", 2, "--passes"),
        (TRACE.to_owned(), "--pool heap", 2, "blocks or pages"),
        (TRACE.to_owned(), "--device sim:big", 1, "8GiB"),
        (TRACE.to_owned(), "--html no/out.html", 1, "could not write no/out.html"),
        ("Action,Pointer,Size\nallocate,1,18446744073709551615".to_owned(), "--html out.html", 1, "more than 1 EiB"),
    ];
    for (trace, options, expected, cause) in cases {
        let Outcome { code, stderr, .. } = Folder::with(trace).replay(options);
        assert!(code == Some(expected) && stderr.contains(cause), "{options}: {stderr}");
    }
}

#[test]
fn an_output_overwrites_neither_the_trace_nor_the_other_output() {
    let folder = Folder::with(TRACE);
    for options in ["--html trace.csv", "--snapshot ./trace.csv", "--html out --snapshot ./out"] {
        let Outcome { code, stderr, .. } = folder.replay(options);
        assert!(code == Some(1) && stderr.contains("would be overwritten"), "{options}: {stderr}");
    }
    assert_eq!(fs::read_to_string(folder.0.join("trace.csv")).unwrap(), TRACE);
}

#[test]
fn a_tag_with_an_eight_bit_escape_code_stays_text_in_json() {
    let tag = "a\u{9b}2J\u{7f}";
    let stdout =
        Folder::with(format!("Action,Pointer,Size,Tag\nallocate,1,9999,{tag}")).replay("--limit 1 --json").stdout;
    assert!(!stdout.contains(['\u{9b}', '\u{7f}']), "{stdout:?}");
    assert_eq!(serde_json::from_str::<Value>(&stdout).unwrap()["failure"]["tag"], tag);
}

#[test]
fn utf16_reads_the_same() {
    let text = format!("\u{feff}{}", TRACE.replace(',', "\t").replace('\n', "\r\n"));
    let bytes: Vec<u8> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(Folder::with(bytes).json("")["peak_requested_bytes"], 96 * MIB + 1000);
}

#[test]
fn the_page_has_the_terminals_verdict_and_the_pools_reserved_bytes() {
    let folder = Folder::with(TRACE);
    let (report, stdout) = (folder.json("--html out.html"), folder.replay("").stdout);
    let (text, page) = folder.page();
    let view = &page["views"][0];
    assert_eq!(view["headline"], stdout.lines().last().unwrap());
    let highest = items(&view["curves"][0]["points"]).map(|point| number(&point[1])).max();
    assert_eq!(highest, report["peak_reserved_bytes"].as_u64());
    assert!(!text.contains("://"), "it needs nothing from elsewhere");
}

#[test]
fn the_request_that_a_job_died_of_takes_no_place_on_the_page() {
    let rows = "allocate,1,2097152\nallocate,2,2097152\nallocate failure,0,104857600\nfree,2,\nfree,1,\n";
    let folder = Folder::with(format!("Action,Pointer,Size\n{rows}"));
    let stdout = folder.replay("--html out.html").stdout;
    let view = &folder.page().1["views"][0];
    let (curve, caveat) = (&view["curves"][0], view["findings"][1]["text"].as_str().unwrap());
    let first_high = items(&curve["points"]).find(|point| number(&point[1]) > 100 * MIB).unwrap();
    assert_eq!(json!([first_high[0], curve["end"], view["end"]]), json!([2, 4, 4]));
    assert!(caveat.contains("ran out of memory") && stdout.contains(caveat), "{stdout}");
}

#[test]
fn hostile_tags_stay_text_in_the_terminal_and_the_page() {
    let tag = "\"=</script><!--<img src=x>\n\x1b[2J\"\"{data}\"";
    let folder = Folder::with(format!("Action,Pointer,Size,Tag\nallocate,1,9,{tag}\nallocate,2,99999999999,{tag}"));
    let Outcome { code, stdout, stderr } = folder.replay("--limit 1GiB --html out.html");
    let shown = r#"=</script><!--<img src=x>\n\u{1b}[2J"{data}"#;
    assert!(code == Some(1) && stderr.contains(shown) && !(stdout + &stderr).contains('\x1b'), "{stderr}");
    let (text, page) = folder.page();
    assert!(!text.contains("<img") && !text.contains("<!--") && text.matches("</script").count() == 2);
    assert_eq!(page["tables"]["names"][0], shown);
}

#[test]
fn a_trace_with_no_events_has_no_peak_and_no_time() {
    let folder = Folder::with("Action,Pointer,Size\n");
    let report = folder.json("--passes 2 --html out.html --snapshot out.pickle");
    assert_eq!(json!([report["events"], report["warm_ns_per_event"]]), json!([0, null]));
    assert_eq!((&folder.page().1["views"], folder.snapshot().1), (&json!([]), 0));
}
