//! Logs with PyTorch's out-of-memory message, in each of its wordings, or with its memory summary.

use std::io::Read;

use highwater_explain::{Cause, Failure};

use crate::*;

/// 13 GiB live and 512 MiB idle, on a card of 15 with 256 MiB left.
const MESSAGE: &str = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 1 has a total capacity of 15.00 GiB of which \
    256.00 MiB is free. Including non-PyTorch memory, this process has 14.75 GiB memory in use. Of the allocated memory \
    13.00 GiB is allocated by PyTorch, and 512.00 MiB is reserved by PyTorch but unallocated. If reserved but unallocated \
    memory is large try setting PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True to avoid fragmentation.";
const OWN_USE: &str = "Including non-PyTorch memory, this process has 14.75 GiB memory in use. ";
const OLD: &str = "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 1; 15.00 GiB total capacity; 13.00 GiB already \
    allocated; 256.00 MiB free; 13.50 GiB reserved in total by PyTorch)";
const TRACEBACK: &str = r#"Traceback (most recent call last):
  File "/job/train.py", line 7, in <module>
    loss = net(batch)
  File "/job/net.py", line 40, in forward
    return self.head(x)
  File "/env/site-packages/torch/nn/modules/linear.py", line 125, in forward
    return F.linear(input, self.weight, self.bias)
torch.OutOfMemoryError: "#;
const SUMMARY: &str = "|===========================================================================|
|                  PyTorch CUDA memory summary, device ID 2                 |
|            CUDA OOMs: 3            |        cudaMalloc retries: 4         |
|        Metric         | Cur Usage  | Peak Usage | Tot Alloc  | Tot Freed  |
| Allocated memory      |   1024 MiB |   6144 MiB |  90000 GiB |  89999 GiB |
|       from large pool |   1000 MiB |   6000 MiB |  80000 GiB |  79999 GiB |
| GPU reserved memory   |   2048 MiB |   7168 MiB |   8192 MiB |   6144 MiB |
";

pub fn sample() -> String {
    format!("epoch 1\n{TRACEBACK}{MESSAGE}\n")
}

fn device(log: &str) -> DeviceExplanation {
    explain(log.as_bytes()).devices.remove(0)
}

fn failure(log: &str) -> Failure {
    device(log).failure.unwrap()
}

/// On one line.
fn report(log: &str) -> String {
    Vec::from_iter(explain(log.as_bytes()).to_string().split_whitespace()).join(" ")
}

#[track_caller]
fn assert_says(log: &str, said: &[&str], unsaid: &[&str]) {
    let report = report(log);
    assert!(said.iter().all(|it| report.contains(it)) && !unsaid.iter().any(|it| report.contains(it)), "{report}");
}

fn prefixed(log: &str, prefix: impl Fn(usize) -> String) -> String {
    log.lines().enumerate().map(|(number, line)| format!("{}{line}\n", prefix(number))).collect()
}

#[test]
fn every_wording_gives_the_same_figures() {
    let wordings = [
        MESSAGE.to_owned(),
        MESSAGE.replace("capacity", "capacty"),
        MESSAGE.replace("GPU 1", "GPU \x01"),
        MESSAGE.replace("CUDA", "HIP").replace(OWN_USE, ""),
        MESSAGE.replace(OWN_USE, "Process 77 has 17179869184.00 GiB memory in use. 14.90 GiB allowed; "),
        OLD.to_owned(),
        OLD.replace("free; ", "free; 14.90 GiB allowed; "),
        OLD.replace("13.50 GiB reserved in total by PyTorch", "512.00 MiB cached"),
    ];
    for log in wordings {
        let (index, it) = (device(&log).index, failure(&log));
        assert_eq!(
            (index, it.requested_bytes, it.live_bytes, it.reserved_bytes, it.device_free_bytes, it.cause),
            (1, 2 * GIB, 13 * GIB, Some(13 * GIB + 512 * MIB), Some(256 * MIB), Cause::LiveBytes),
            "{log}"
        );
    }
}

#[test]
fn what_loggers_and_terminals_add_changes_nothing() {
    let (log, clean) = (sample(), explain(sample().as_bytes()).to_json());
    assert_eq!((failure(&log).site.as_str(), failure(&log).count), ("/job/net.py:40", 1));
    let wrapped = Vec::from_iter(MESSAGE.as_bytes().chunks(61).map(String::from_utf8_lossy)).join("\n");
    let variants = [
        prefixed(&log, |_| "[rank3]: ".to_owned()),
        prefixed(&log, |_| " 12: ".to_owned()),
        prefixed(&log, |number| format!("2025-01-02T03:04:{number:02}.5Z ERROR [core.py:390] ")),
        prefixed(&log, |_| "\x1b[36m(Worker pid=81)\x1b[0m ".to_owned()),
        prefixed(&format!("{TRACEBACK}{wrapped}"), |_| "[default0]:".to_owned()),
        log.replace("\"/job/net.py\"", "\x1b[35m\"/job/net.py\"\x1b[0m")
            .replace("2.00 GiB", "\x1b[1;36m2.00\x1b[0m GiB"),
        log.replace('\n', "\r\n").replace("epoch 1\r\n", " 10%|#  |\r 20%|## |\0"),
        log.replace(' ', "\u{a0}"),
        log.lines().map(|line| format!("{}\n", json!({ "log": format!("{line}\n") }))).collect(),
        json!({ "level": "error", "exception": log }).to_string(),
        format!("{{'loss': 1.5, 'epoch': 0.1}}\n\"an open quote\nstate, action, reward\n{log}"),
        format!("[[1, 2], [3, 4]]\n{}\n{log}", "x".repeat(3 << 20)),
        // It is printed before its traceback, and again by the parent.
        format!(
            "failed: {MESSAGE}\n{log}Traceback (most recent call last):\n  File \"up.py\", line 1, in f\nError: {MESSAGE}"
        ),
        format!("{log}stopped: {}", &MESSAGE[..50]),
    ];
    for variant in variants {
        assert_eq!(explain(variant.as_bytes()).to_json(), clean, "{variant:.900}");
    }
    let utf16: Vec<u8> = format!("\u{feff}{log}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for saved in [utf16, gzipped(log.as_bytes()), [b"caf\xe9\n", log.as_bytes()].concat()] {
        assert_eq!(explain(&saved).to_json(), clean);
    }
}

#[test]
fn each_kind_of_traceback_gives_the_users_line() {
    let library = "/env/site-packages/torch/nn/functional.py";
    let tracebacks = [
        (
            format!("Cell In[3], line 9, in f(x)\n----> 9 g(x)\n\nFile {library}:5, in Relu.g(x)\n"),
            "<ipython-input-3-cell>:9",
        ),
        (format!("File ~/net.py:40, in Net.forward(self)\n\nFile {library}:5, in g(x)\n"), "~/net.py:40"),
        (format!("/c/net.py in f(x)\n     39 y = 1\n---> 40 g(x)\n\n{library} in g(x)\n--> 5 h()\n"), "/c/net.py:40"),
        ("[/c/net.py](https://localhost:8080/#) in f(x)\n---> 40 g(x)\n".to_owned(), "/c/net.py:40"),
        (format!("tests/a.py:4: in test_a\n    g()\n{library}:5: in g\nE   "), "tests/a.py:4"),
        (
            "│ /job/net.py:40 in f  │\n│      │\n│ ❱ 40 │ g(x) │\n│      │\n│ /env/site-packages/torch/nn/func │\n\
             │ tional.py:5 in g │\n╰────╯\n"
                .to_owned(),
            "/job/net.py:40",
        ),
        (
            format!(
                "  File \"C:\\new\\train.py\", line 7, in f\nRuntimeError: Caught RuntimeError in replica 0 on device 0.\n\
                 Original Traceback (most recent call last):\n  File \"{library}\", line 5, in g\n"
            ),
            r"C:\new\train.py:7",
        ),
        ("│ /a/long/way/to/the/jo │\n│ b/net.py:40 in f │\n".to_owned(), "/a/long/way/to/the/job/net.py:40"),
        ("  File \"other.py\", line 1, in f\nKeyError: 'x'\n".to_owned(), "(unknown)"),
    ];
    for (traceback, site) in tracebacks {
        assert_eq!(failure(&format!("{traceback}OutOfMemoryError: {MESSAGE}")).site, site, "{traceback}");
    }
}

#[test]
fn ranks_that_write_at_once_are_told_apart() {
    let other = sample().replace("net.py", "loss.py").replace("GPU 1", "GPU 0");
    let log: String =
        sample().lines().zip(other.lines()).map(|(a, b)| format!("[rank1]: {a}\n[rank0]: {b}\n")).collect();
    let sites = explain(log.as_bytes()).devices.into_iter().map(|it| it.failure.unwrap().site);
    assert_eq!(Vec::from_iter(sites), ["/job/loss.py:40", "/job/net.py:40"]);
    assert_eq!(explain(format!("{MESSAGE}{}", OLD.replace("GPU 1", "GPU 2")).as_bytes()).devices.len(), 2);
    assert_says(&format!("{MESSAGE}\n{}", OLD.replace("GPU 1", "GPU 2").replace("13.", "3.")), &[], &["device_map"]);
}

#[test]
fn the_last_of_several_failures_is_explained() {
    let last = failure(&format!("{}retrying\n{}", sample(), MESSAGE.replace("2.00 GiB", "1.00 GiB")));
    assert_eq!((last.count, last.requested_bytes, last.site.as_str()), (2, GIB, "(unknown)"));
}

#[test]
fn a_process_in_a_container_is_no_stranger_to_itself() {
    let with = |uses: &str| MESSAGE.replace(OWN_USE, uses);
    assert_eq!(failure(&with("Process 77 has 14.75 GiB memory in use. ")).cause, Cause::LiveBytes);
    let shared =
        with("Process 5 has 9.00 GiB memory in use. Process 77 has 5.75 GiB memory in use. ").replace("13.00", "4.50");
    assert_says(&shared, &["Other processes held 9.0 GiB"], &["batch"]);
    // Those of other containers are not listed.
    assert_says(&MESSAGE.replace("14.75", "5.75").replace("13.00", "4.50"), &["Other processes held 9.0 GiB"], &[]);
    assert_says(&MESSAGE.replace("13.00", "4.50"), &["9.8 GiB outside PyTorch's allocator"], &["Other processes"]);
    assert_says(&OLD.replace("13.", "3."), &["held only 3.5 GiB of the card's 15.0 GiB"], &["No common card"]);
}

#[test]
fn a_little_idle_memory_is_not_blamed_where_others_hold_much() {
    for log in [MESSAGE, OLD] {
        assert_eq!(
            failure(&log.replace("2.00 GiB", "600.00 MiB").replace("15.00", "80.00")).cause,
            Cause::OtherProcesses
        );
    }
    assert_says(&OLD.replace("15.00", "6.00").replace("13.", "3."), &["2.2 GiB of 6.0 GiB was held outside"], &[]);
}

#[test]
fn ranks_that_fail_alike_get_their_advice_once() {
    let report = report(&format!("{}{}", sample(), sample().replace("GPU 1", "GPU 2")));
    assert_eq!(["Request", "Change"].map(|row| report.matches(row).count()), [2, 1]);
}

#[test]
fn idle_memory_of_private_pools_is_not_live() {
    let log =
        MESSAGE.replace("PyTorch, and", "PyTorch, with 3.00 GiB allocated in private pools (e.g., CUDA Graphs), and");
    assert_eq!((failure(&log).live_bytes, failure(&log).cause), (10 * GIB, Cause::PrivatePools));
}

#[test]
fn the_cure_for_fragmentation_is_one_that_this_pytorch_has() {
    let small = |log: &str| log.replace("2.00 GiB", "600.00 MiB");
    assert_says(&small(MESSAGE), &["Fragmentation", "Set PYTORCH_CUDA_ALLOC_CONF=expandable"], &["at most"]);
    assert_says(&small(OLD), &["older than 2.1", "max_split_size_mb"], &[]);
    assert_says(&small(MESSAGE).replace("CUDA", "HIP"), &["PYTORCH_HIP_ALLOC_CONF"], &[]);
    assert_eq!(device(&MESSAGE.replace("CUDA", "HIP")).cards, ["mi300x"]);
    let warned = format!("expandable_segments: memory mapping failed with OOM on device 1\n{}", small(MESSAGE));
    assert_says(&warned, &["Fragmentation"], &["Set PYTORCH"]);
}

#[test]
fn a_limit_is_blamed_only_if_the_message_has_one() {
    let roomy = OLD.replace("13.", "3.").replace("256.00 MiB", "11.00 GiB");
    assert_says(&roomy.replace("free; ", "free; 4.00 GiB allowed; "), &["the limit of 4.0 GiB was in the way"], &[]);
    assert_says(&roomy, &["does not say what was in the way"], &[]);
}

#[test]
fn advice_follows_the_part_of_the_step_that_failed() {
    let unsaid = ["before the recording", "(unknown)", "1 buffer", "died early"];
    assert_says(
        &sample(),
        &["2.0 GiB at job/net.py:40", "inference_mode", "at least 15.0 GiB", "record -o", "rounded"],
        &unsaid,
    );
    assert_says(&sample().replace("in forward", "in backward"), &["in the backward pass"], &["inference_mode"]);
    assert_says(&sample().replace("in forward", "in _apply"), &["quantised"], &["batch"]);
    assert_says(&MESSAGE.replace("2.00 GiB", "90.00 GiB"), &["check the shapes"], &unsaid);
}

#[test]
fn a_message_with_few_figures_claims_no_more() {
    let unsaid = ["0 B", "Fragmentation", "cards", "all else"];
    let cut = format!("{TRACEBACK}CUDA out of memory. Tried to allocate 2.00 GiB. GPU \n12/100 steps");
    assert_says(&cut, &["Device 0 ran out of memory.", "2.0 GiB at job/net.py:40"], &unsaid);
    for start in ["DefaultCPUAllocator: can't allocate memory", "DefaultCPUAllocator: not enough memory"] {
        let log = format!("{TRACEBACK}{start}: you tried to allocate 2147483648 bytes. Error code 12");
        assert_says(&log, &["The CPU ran out of memory.", "2.0 GiB at job/net.py:40", "profile_memory"], &unsaid);
    }
    let preempted = "CUDA out of memory. Allocation was preemptively rejected because it would exceed \
        per_process_memory_fraction limit. Requested size: 3.00 GiB";
    assert_says(preempted, &["3.0 GiB", "pass the memory fraction"], &unsaid);
    let asynchronous = "Allocation on device 3 would exceed allowed memory. (out of memory)\nCurrently allocated     : 7.00 GiB\n\
        Requested               : 2.00 GiB\nDevice limit            : 8.00 GiB\nFree (according to CUDA): 0 bytes\n\
        PyTorch limit (set by user-supplied memory fraction)\n                        : 17179869184.00 GiB";
    assert_eq!((device(asynchronous).index, failure(asynchronous).cause), (3, Cause::LiveBytes));
    assert_eq!(failure(&asynchronous.replace("7.00", "1.00")).cause, Cause::Unknown);
    assert_says(asynchronous, &["held 7.0 GiB of the device's 8.0 GiB"], &["Fragmentation"]);
    let driver = format!("{TRACEBACK}CUDA error: out of memory").replace("torch.OutOfMemory", "Runtime");
    assert_says(&driver, &["at job/net.py:40, outside PyTorch's allocator"], &[]);
    assert!(Recording::read(&b"    if \"CUDA error: out of memory\" in str(error):\n"[..]).is_err());
}

#[test]
fn a_summary_gives_its_peak() {
    for log in [SUMMARY.to_owned(), SUMMARY.replace("iB", "B "), format!("{SUMMARY:?}")] {
        let it = device(&log);
        assert_eq!((it.index, it.peak_requested_bytes, it.recorded_peak_reserved_bytes), (2, 6 * GIB, Some(7 * GIB)));
        assert_says(&log, &["peaked at 6.0 GiB", "1.0 GiB live and 2.0 GiB reserved", "3 requests"], &["one moment"]);
    }
}

#[test]
fn a_long_log_of_many_processes_is_read_to_its_end() {
    let noise: String = (0..50_000).map(|pid| format!("(W pid={pid})   File \"a.py\", line 1, in f\n")).collect();
    let log = noise.as_bytes().chain(std::io::repeat(b'.').take(8 * MIB));
    let recording = Recording::read(log.chain(sample().as_bytes())).unwrap();
    assert_eq!(recording.explain().to_json(), explain(sample().as_bytes()).to_json());
}
