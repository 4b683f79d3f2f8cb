//! Reading profiler traces.

use highwater_explain::Cause;

use crate::*;

fn memory(ts: f64, address: u64, bytes: i64, allocated: u64) -> Value {
    json!({ "ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": ts, "args": {
        "Addr": address, "Bytes": bytes, "Device Type": 1, "Device Id": 2, "Total Allocated": allocated, "Total Reserved": 20 * GIB,
    }})
}

fn span(category: &str, name: &str, tid: u32, ts: f64, dur: f64) -> Value {
    json!({ "ph": "X", "cat": category, "name": name, "pid": 1, "tid": tid.to_string(), "ts": ts, "dur": dur })
}

fn file(events: &[Value]) -> Vec<u8> {
    let cards = [json!({ "id": 2, "name": "NVIDIA A100", "totalGlobalMem": 40 * GIB })];
    json!({ "schemaVersion": 1, "traceEvents": events, "deviceProperties": cards }).to_string().into_bytes()
}

pub fn sample() -> Vec<u8> {
    file(&[
        memory(9.5, 0x10, -2048, 1512),
        span("cpu_op", "aten::mm", 1, 2.0, 2.0),
        span("cpu_op", "aten::empty", 1, 2.5, 1.0),
        span("cpu_op", "aten::other_thread", 2, 0.0, 99.0),
        span("python_function", "model.py(40): forward", 1, 1.0, 4.0),
        span("user_annotation", "encoder", 1, 0.5, 5.0),
        span("cpu_op", "aten::ones", 1, 6.0, 1.0),
        memory(6.25, 0x20, 512, 3560),
        memory(3.0, 0x10, 2048, 3048),
    ])
}

pub fn zstd(file: &[u8]) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(file, ruzstd::encoding::CompressionLevel::Fastest)
}

#[test]
fn holders_are_the_enclosing_calls_and_the_totals_show_the_start() {
    let device = explain(&sample()).devices.remove(0);
    assert_eq!(
        (device.index, device.peak_requested_bytes, device.recorded_peak_reserved_bytes),
        (2, 3560, Some(20 * GIB))
    );
    assert_eq!(holders(&device), [("model.py:40", 2048), ("(before the recording)", 1000), ("aten::ones", 512)]);
    assert_eq!([&device.by_operator[0].name, &device.by_annotation[0].name], ["aten::mm", "encoder"]);
}

#[test]
fn it_reads_the_same_however_it_was_saved() {
    let (clean, text) = (explain(&sample()).to_json(), String::from_utf8(sample()).unwrap());
    let pretty = serde_json::to_string_pretty(&text.parse::<Value>().unwrap()).unwrap().replace('\n', "\r\n");
    let utf16: Vec<u8> = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    // As `pzstd` writes them: each frame behind one that is to be skipped.
    let frames =
        sample().chunks(500).flat_map(|part| [b"\x50\x2a\x4d\x18\x01\0\0\0!".to_vec(), zstd(part)]).flatten().collect();
    for saved in [
        zstd(&sample()),
        frames,
        gzipped(&sample()),
        pretty.into_bytes(),
        format!("\u{feff}{text}").into_bytes(),
        utf16,
    ] {
        assert_eq!(explain(&saved).to_json(), clean);
    }
}

#[test]
fn a_failure_is_judged_by_the_cards_total() {
    let cause = |asked_gib: i64| {
        let mut failure = memory(2.0, 0, asked_gib << 30, 19 * GIB);
        failure["name"] = "[OutOfMemory]".into();
        explain(&file(&[memory(1.0, 0x10, 19 << 30, 19 * GIB), failure])).devices[0].failure.as_ref().unwrap().cause
    };
    assert_eq!([30, 5].map(cause), [Cause::LiveBytes, Cause::OtherProcesses]);
}

#[test]
fn a_trace_without_memory_events_names_the_option() {
    let explanation = explain(&file(&[span("cpu_op", "aten::mm", 1, 2.0, 2.0)]));
    assert!(explanation.devices.is_empty() && explanation.to_string().contains("profile_memory=True"));
}

#[test]
fn a_trace_that_has_the_option_on_is_not_told_to_turn_it_on() {
    let trace = json!({ "profile_memory": 1, "traceEvents": [span("cpu_op", "aten::mm", 1, 2.0, 2.0)] });
    let report = explain(trace.to_string().as_bytes()).to_string();
    assert!(report.contains("profile_all_threads") && !report.contains("profile_memory=True"), "{report}");
}

#[test]
fn names_that_are_not_escaped_are_read_as_they_stand() {
    let text = String::from_utf8(sample()).unwrap().replacen('{', r#"{"traceName": "C:\Users\me\", "#, 1);
    let (before, after) = text.split_once("model.py").unwrap();
    let names: [&[u8]; 6] =
        [br#"by "gen""#, br#"a", "b"#, br#"{"x"}.py"#, br"C:\work\net.py", br"src\net.py", b"net\xa0\x07.py"];
    // The last puts the event across the edge of what has been read.
    for (name, spaces) in names.into_iter().flat_map(|name| [(name, 0), (name, (256 << 10) - before.len() - 9)]) {
        let before = before.replacen(' ', &" ".repeat(spaces + 1), 1);
        let device = explain(&[before.as_bytes(), name, after.as_bytes()].concat()).devices.remove(0);
        let site = format!("{}:40", String::from_utf8_lossy(name));
        assert_eq!((holders(&device)[0], device.peak_requested_bytes), ((site.as_str(), 2048), 3560));
    }
    let broken = text.replace("\"dur\":4.0", "\"dur\":4..");
    assert!(Recording::read(broken.as_bytes()).unwrap_err().to_string().contains("damaged"));
}
