//! What the reader accepts, and what it says of the rest.

use std::io::{self, Read};

use highwater_core::trace::{MAX_ROW_BYTES, Trace};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const PLAIN: &str = "Action,Pointer,Size,Stream,Tag\nallocate,0xa,3000,0,é\nallocate,0xb,500,0,\nfree,0xa,3000,0,é\n";

/// Each event's change to the live bytes, and its tag.
#[track_caller]
fn changes(csv: &str) -> Vec<(i64, String)> {
    let trace = Trace::read(csv.as_bytes()).unwrap();
    let sign = |is_allocation| if is_allocation { 1 } else { -1 };
    let steps = trace.steps().iter();
    steps.map(|step| (sign(step.is_allocation) * step.bytes as i64, trace.tags()[step.tag as usize].clone())).collect()
}

#[track_caller]
fn assert_refused(input: impl Read, line: u64, cause: &str) {
    let error = Trace::read(input).unwrap_err();
    assert!(error.line == line && error.cause.contains(cause), "{error}");
}

#[test]
fn rmm_logs_are_read_with_their_null_pointers_and_stream_spellings() {
    let log = "Thread,Time,Action,Pointer,Size,Stream
71,14:21:19.998533,allocate,0x7f30a0000000,256,0
71,14:21:19.998534,allocate,(nil),0,0x0
72,14:21:19.998535,allocate,0x0,0,0x2
72,14:21:19.998536,allocate failure,(nil),99999999999,0x2
71,14:21:19.998537,free,0x7f30a0000000,256,0x55d0c8
72,14:21:19.998538,allocate,0x7f30a0000000,1024,0x2
71,14:21:19.998539,free,(nil),0,0
71,14:21:19.998540,free,0x0,0,0
71,14:21:19.998541,free,0x0,0,0
";
    let trace = Trace::read(log.as_bytes()).unwrap();
    let steps: Vec<_> = trace.steps().iter().map(|step| (step.line, step.bytes, step.slot, step.stream)).collect();
    assert_eq!(
        steps,
        [(2, 256, 0, 0), (3, 0, 1, 0), (4, 0, 2, 1), (6, 256, 0, 2), (7, 1024, 0, 1), (8, 0, 2, 0), (9, 0, 1, 0)]
    );
    assert_eq!((trace.peak_requested_bytes(), trace.slot_count()), (1024, 3));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn what_spreadsheets_save_reads_the_same() {
    let variants = [
        PLAIN.to_owned(),
        format!("\u{feff}{}", PLAIN.replace('\n', "\r\n")),
        PLAIN.replace('\n', "\r"),
        PLAIN.replace(',', ", "),
        PLAIN.replace(',', ", ").replace('é', "\"é\""),
        PLAIN.replace(',', "\t").replace("0xa,", "0XA,"),
        format!("sep=;\n{}", PLAIN.replace(',', ";").replace("00;", "00,00;")),
        format!("My trace,,,,\n\n{PLAIN},,,,\n\n"),
        PLAIN.replace("500,0,", "500.0,0").trim_end().to_owned(),
        "note,\"TAG\", size ,pointer,action\nx,é,3000,A,Allocate\n,,500,b,allocate\n,,,0x0a,FREE\n".to_owned(),
    ];
    for csv in variants {
        assert_eq!(changes(&csv), [(3000, "é".into()), (500, "".into()), (-3000, "é".into())], "{csv:?}");
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn thousands_separators_of_any_country_are_read() {
    for size in ["\"1,234,567\"", "1.234.567", "1 234 567", "1\u{202f}234\u{202f}567", "1'234'567", "\"12,34,567.00\""]
    {
        assert_eq!(changes(&format!("Action,Pointer,Size\nallocate,1,{size}\n"))[0].0, 1_234_567, "{size}");
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_log_cut_anywhere_in_its_last_row_is_read_up_to_there() {
    let whole = "Thread,Time,Action,Pointer,Size,Stream,Tag\n7,14:21:19.9,allocate,0xa0,256,0x0,\n";
    let last = "7,14:21:19.9,allocate,0xb0,1024,0x0,\"a,b\"";
    let cuts = (1..=last.find(",0x0").unwrap()).chain([last.len() - 2]);
    for trace in cuts.map(|end| Trace::read(format!("{whole}{}", &last[..end]).as_bytes()).unwrap()) {
        assert_eq!((trace.peak_requested_bytes(), trace.warnings().len()), (256, 1));
        assert!(trace.warnings()[0].contains("line 3, is cut short"), "{:?}", trace.warnings());
    }
    assert!(Trace::read(format!("{whole}{last}").as_bytes()).unwrap().warnings().is_empty());
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn messages_between_rows_are_passed_over_and_counted() {
    let noisy = PLAIN.replace("\nallocate,0xb", "\nepoch 1, loss 0.25, lr 3\n[info] \"free\" memory: 3\nallocate,0xb");
    let noisy = "loading\n".repeat(30) + &noisy;
    assert_eq!(changes(&noisy), changes(PLAIN));
    let trace = Trace::read(noisy.as_bytes()).unwrap();
    assert_eq!(trace.warnings(), ["2 lines that are no events were passed over, the first of them line 33"]);
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn rmms_older_logs_are_read() {
    let log = "Event Type,Device ID,Address,Stream,Size (bytes),Free Memory,Total Memory,Current Allocs,Location
Alloc,3,0x7f0600000,0,80,0,0,1,/src/frame.py:68
Free,3,0x7f0600000,0,0,0,0,0,/src/frame.py:99
";
    assert_eq!(changes(log), [(80, "".into()), (-80, "".into())]);
    let trace = Trace::read(log.as_bytes()).unwrap();
    assert_eq!((trace.locations(), trace.steps()[1].device), (&["/src/frame.py:68".to_owned()][..], 3));
    assert_eq!(changes(&PLAIN.replace("free", "deallocate")), changes(PLAIN));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn buffers_that_are_only_freed_were_live_from_the_start() {
    let rows =
        "allocate,1,10\nfree,1,10\nallocate,1,5\nfree,2,700\nallocate failure,0,9\nallocate,2,30\nfree,3,\nfree,1,\n";
    let trace = Trace::read(format!("Action,Pointer,Size\n{rows}").as_bytes()).unwrap();
    let steps: Vec<_> = trace.steps().iter().map(|step| (step.bytes, step.slot)).collect();
    assert_eq!(steps, [(700, 0), (10, 1), (10, 1), (5, 1), (700, 0), (30, 0), (5, 1)]);
    assert_eq!((trace.peak_requested_bytes(), trace.slot_count(), trace.failures()[0].after_steps), (710, 2, 5));
    assert!(trace.warnings()[0].contains("neither an allocation nor a size"));
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn tags_that_add_up_without_end_are_refused() {
    let rows: String = (0..1200).map(|row| format!("allocate,{row},1,{row:x>60000}\n")).collect();
    assert_refused(format!("Action,Pointer,Size,Tag\n{rows}").as_bytes(), 1120, "67108864 bytes of distinct tags");
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_bad_row_gets_its_line_and_cause_with_any_line_end() {
    let rows = [
        ("malloc,0xc,1,0,", "\"malloc\" is no action"),
        ("\x1b[2J,0xc,1,0,", "\"\\u{1b}[2J\" is no action"),
        ("allocate,0xc,1.54E+08,0,", "scientific notation"),
        ("allocate,0xc,\"1,02\",0,", "\"1,02\" is no size"),
        ("allocate,0xc,4096.000,0,", "is no size"),
        ("allocate,0xc,0.512,0,", "is no size"),
        ("allocate,0xc,\"1,024.512\",0,", "is no size"),
        ("step 1, loss 2,allocate,0xc,1,0,", "does a message run into it"),
        ("\"said the program\nallocate,0xc,1,0,\"", "takes in the next lines"),
        ("allocate,0xc,1,024,0,", "6 cells and the header 5"),
        ("allocate,0xc,-4,0,", "\"-4\" is no size"),
        ("allocate,0xc,,0,", "\"\" is no size"),
        ("allocate,0xc,10", "cut short"),
        ("allocate,,1,0,", "no pointer"),
        ("allocate,0xc,1,main,", "no stream"),
        ("allocate,0xc,1,0,\"open", "never closed"),
        ("allocate,0xc,18446744073709551615,0,", "2^64"),
        ("allocate,0xb,1,0,", "0xb is still allocated from line 3"),
        ("free,0xa,3000,0,", "0xa is freed but not allocated"),
        ("free,0xb,501,0,", "line 3 allocated 500"),
    ];
    for (row, cause) in rows {
        for line_end in ["\n", "\r\n", "\r"] {
            assert_refused(format!("{PLAIN}\n\n{row}\n").replace('\n', line_end).as_bytes(), 7, cause);
        }
    }
    assert_refused(format!("{PLAIN}allocate,0xc,1,0,\"two\nlines\"\nbad,0xd,1\n").as_bytes(), 7, "no action");
    assert_refused(PLAIN.as_bytes().chain(&b"allocate,0xc,1,0,caf\xe9"[..]), 5, "not UTF-8");
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn a_file_that_is_no_trace_is_named_for_what_it_is() {
    assert_refused(io::empty(), 1, "empty");
    assert_refused(io::repeat(0), 1, "not UTF-8 text");
    assert_refused(format!("allocate,0x9,1,0,\n{PLAIN}").as_bytes(), 1, "no header");
    assert_refused(&b"Action,Pointer,Bytes\n"[..], 1, "no Size column");
    assert_refused(&b"\nAction;Pointer;Size;size\n"[..], 2, "two Size columns");
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn an_endless_row_is_refused_and_the_longest_is_read() {
    for byte in *b"x,\"" {
        assert_refused(PLAIN.as_bytes().chain(io::repeat(byte)), 5, "65536 bytes at most");
    }
    let row = |bytes: usize| format!("{PLAIN}allocate,0xc,1,0,{}\n", "x".repeat(bytes - 18));
    assert_eq!(changes(&row(MAX_ROW_BYTES)).len(), 4);
    assert_refused(row(MAX_ROW_BYTES + 1).as_bytes(), 5, "65536 bytes at most");
}

/// Gives a few bytes at a time, as a pipe may.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        (&mut self.0).take(3).read(buffer)
    }
}

#[test]
#[cfg_attr(miri, ignore = "too slow")]
fn lines_are_counted_across_short_reads() {
    let rows: String = (1..9000).map(|pointer| format!("allocate,{pointer},1\r\n")).collect();
    assert_refused(Trickle(format!("Action,Pointer,Size\r\n{rows}bad,0x1,1\r\n").as_bytes()), 9001, "no action");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Default::default() })]

    #[test]
    #[cfg_attr(miri, ignore = "too slow")]
    fn a_damaged_file_is_consistent_or_refused_in_plain_text(
        damage in prop::collection::vec((0..PLAIN.len(), prop::sample::select(&b"\",\r\n\0\x1b\xff'0a"[..])), 1..4),
    ) {
        let mut bytes = PLAIN.as_bytes().to_vec();
        damage.into_iter().for_each(|(index, byte)| bytes[index] = byte);
        match Trace::read(&bytes[..]) {
            Ok(trace) => assert!(trace.steps().iter().all(|step| (step.slot as usize) < trace.slot_count())),
            Err(error) => assert!((1..=7).contains(&error.line) && !error.cause.contains(char::is_control), "{error}"),
        }
    }
}
