//! `highwater check`, on sound drivers and on the CUDA test double with a flaw. No time is judged.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use libtest_mimic::{Arguments, Trial};
use serde_json::Value;

use crate::needs::{missing, no_doubles, unless, with_doubles};
use crate::{complaint, eventually, highwater, json, stdout, trials};

/// Picks five cases, of which only one fills.
const OFFSETS: &str = "keep_to_their_offsets";
const FILLS: &str = "fills_keep_to_their_offsets";

pub fn trials(arguments: &Arguments) -> Vec<Trial> {
    let anywhere = trials![the_cpu_passes, skips_alone_are_no_pass, bad_arguments_name_the_cure];
    #[cfg_attr(not(unix), allow(unused_mut))]
    let mut on_doubles = trials![
        doubles_pass_and_are_not_hardware,
        wrong_bytes_name_the_case,
        a_crash_costs_one_case,
        a_hang_costs_one_case,
        a_driver_that_dies_on_loading_leaves_the_others,
        the_pattern_test_catches_memory_that_is_reused_too_early,
        a_full_card_is_left_alone,
        a_small_card_gives_a_quarter_at_most,
        only_a_card_in_use_is_to_be_freed,
        what_highwater_works_around_is_no_failure,
        a_lost_card_gives_a_short_report,
        a_stuck_worker_ends_with_its_supervisor,
    ];
    #[cfg(unix)]
    on_doubles.extend(trials![a_terminal_shows_the_case_in_progress]);
    [
        anywhere,
        unless(missing("vulkan"), arguments, trials![vulkan_passes]),
        unless(missing("opencl"), arguments, trials![opencl_passes]),
        unless(no_doubles(), arguments, on_doubles),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn check(args: &[&str]) -> Command {
    highwater(&[&["check"], args].concat())
}

fn on_card(card: &str, flaw: &str, args: &[&str]) -> Command {
    let mut command = with_doubles(check(args));
    command.env("HIGHWATER_DOUBLE_CUDA", card).env("HIGHWATER_DOUBLE_FLAW", flaw).env_remove("CUDA_VISIBLE_DEVICES");
    command
}

#[track_caller]
fn report(command: &mut Command, status: i32) -> String {
    let output = command.output().unwrap();
    let report = String::from_utf8(output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(status), "{report}{}", String::from_utf8_lossy(&output.stderr));
    report
}

/// The JSON of the first device.
#[track_caller]
fn checked(command: &mut Command, status: i32) -> Value {
    serde_json::from_str::<Value>(&report(command.arg("--json"), status)).unwrap()["devices"][0].take()
}

fn cases(device: &Value) -> &[Value] {
    device["cases"].as_array().unwrap()
}

fn named<'a>(device: &'a Value, status: &str) -> Vec<&'a str> {
    cases(device).iter().filter(|case| case["status"] == status).map(|case| case["name"].as_str().unwrap()).collect()
}

/// Checks the device in full, and returns its kind.
fn passes(command: &mut Command) -> Value {
    let document = json(command.arg("--json"));
    let device = &document["devices"][0];
    assert!(document["version"] == 1 && document["verdict"] == "passed", "{document}");
    let passed = named(device, "passed");
    for name in ["create::float32", "pool::blocks::patterns_survive_work_in_flight", "copy_rates"] {
        assert!(passed.contains(&name), "{name} is not among {passed:?}");
    }
    assert!(named(device, "skipped").contains(&"runs_out_of_memory_and_recovers"));
    assert!(cases(device).iter().all(|case| (case["status"] == "passed") == case["message"].is_null()), "{device}");
    assert!(device["copy_rates"]["pinned_up_bytes_per_second"].as_f64() > Some(0.0), "{device}");
    assert!((1..=64 << 20).contains(&device["peak_bytes"].as_u64().unwrap()), "{}", device["peak_bytes"]);
    device["device"]["kind"].clone()
}

fn the_cpu_passes() {
    assert_eq!(passes(&mut check(&["cpu"])), "cpu");
}

fn driver_passes(id: &str) {
    let is_software = highwater::device(id).unwrap().properties().kind == highwater::MemoryKind::Host;
    assert_eq!(passes(&mut check(&[id])), if is_software { "software_driver" } else { "hardware" });
}

fn vulkan_passes() {
    driver_passes("vulkan:0");
}

fn opencl_passes() {
    driver_passes("opencl:0");
}

fn doubles_pass_and_are_not_hardware() {
    assert_eq!(passes(&mut on_card("81920", "", &["cuda:0"])), "test_double");
    let report = stdout(&mut on_card("2048", "", &["cuda,rocm:0", "--only", OFFSETS]));
    assert!(report.matches(": a test double\n").count() == 2 && !report.contains("hardware"), "{report}");
    assert!(report.contains("PASSED on cuda:0, rocm:0.") && report.ends_with("No GPU was checked.\n"), "{report}");
}

fn skips_alone_are_no_pass() {
    let report = report(&mut check(&["cpu", "--only", "runs_out"]), 3);
    assert!(report.contains("skipped   3: it would allocate until it is refused\n"), "{report}");
    assert!(report.contains("INCOMPLETE on cpu"), "{report}");
}

fn bad_arguments_name_the_cure() {
    assert!(complaint(&mut check(&["abacus"])).contains("choose from"));
    assert!(complaint(&mut check(&["cpu", "--only", "abacus"])).contains("--json lists them all"));
    assert!(complaint(&mut check(&["cpu", "--timeout", "0"])).contains("--timeout"));
}

fn wrong_bytes_name_the_case() {
    let report = report(&mut on_card("2048", "fills-fall-short", &["cuda,cpu", "--only", OFFSETS]), 1);
    assert!(report.contains(&format!("FAILED   {FILLS}\n")) && report.contains("is wrong"), "{report}");
    assert!(report.contains("4 passed, 1 failed") && report.contains("FAILED on cuda:0. "), "{report}");
}

/// The case that fills is lost, and the next one, which needs a new worker, passes. Returns the former's JSON.
fn costs_one_case(flaw: &str, status: &str, timeout: &str) -> String {
    let device = checked(&mut on_card("2048", flaw, &["cuda", "--only", OFFSETS, "--timeout", timeout]), 1);
    assert_eq!((named(&device, status), named(&device, "passed").len()), (vec![FILLS], 4), "{device}");
    assert_eq!(cases(&device).last().unwrap()["status"], "passed");
    cases(&device).iter().find(|case| case["name"] == FILLS).unwrap().to_string()
}

fn a_crash_costs_one_case() {
    assert!(costs_one_case("fills-crash", "crashed", "30").contains("SIGSEGV"));
}

fn a_hang_costs_one_case() {
    let case = costs_one_case("fills-hang", "hung", "5");
    assert!(case.contains("no answer in 5 s") && case.contains("stuck in a fill"), "{case}");
}

/// The double aborts when it reads that a card is so small.
fn a_driver_that_dies_on_loading_leaves_the_others() {
    let report = report(&mut on_card("1", "", &["cuda,cpu", "--only", OFFSETS]), 1);
    assert!(report.contains("CRASHED  load_the_driver") && report.contains("a card needs a size"), "{report}");
    assert!(report.contains("5 passed") && report.contains("FAILED on cuda. "), "{report}");
}

fn the_pattern_test_catches_memory_that_is_reused_too_early() {
    let device = checked(&mut on_card("2048", "events-pass-early", &["cuda", "--only", "patterns"]), 1);
    assert_eq!(named(&device, "failed").len() + named(&device, "crashed").len(), 2, "{device}");
}

fn a_full_card_is_left_alone() {
    let device = checked(&mut on_card("81920:full", "", &["cuda"]), 3);
    assert!(device["verdict"] == "incomplete" && device["peak_bytes"].is_null(), "{device}");
    assert_eq!(named(&device, "no_room").len(), cases(&device).len());
}

/// The context takes 64 of the 256 MiB.
fn a_small_card_gives_a_quarter_at_most() {
    let device = checked(&mut on_card("256", "", &["cuda"]), 3);
    assert_eq!(named(&device, "passed"), ["copy_rates"]);
    assert!((1..=48 << 20).contains(&device["peak_bytes"].as_u64().unwrap()), "{device}");
}

fn only_a_card_in_use_is_to_be_freed() {
    let report = report(&mut on_card("256,2048:full", "", &["cuda", "--only", FILLS]), 3);
    assert!(report.contains("INCOMPLETE on cuda:0: too small for some cases"), "{report}");
    assert!(report.contains("INCOMPLETE on cuda:1: free some memory"), "{report}");
}

fn what_highwater_works_around_is_no_failure() {
    let report = stdout(&mut on_card("2048:denied:unreservable", "", &["cuda", "--only", "neighbours"]));
    assert!(report.contains("1 passed, 1 skipped") && report.contains("claims to map pages"), "{report}");
}

fn a_lost_card_gives_a_short_report() {
    let report = report(&mut on_card("2048:lost", "", &["cuda", "--only", "pool::"]), 1);
    assert!(report.lines().count() < 20 && report.contains("more, which --json lists"), "{report}");
    assert!(report.contains("of an unknown kind") && !report.contains("hardware"), "{report}");
}

/// This test is the supervisor, whose death closes the worker's input.
fn a_stuck_worker_ends_with_its_supervisor() {
    let mut command = with_doubles(highwater(&["check-worker"]));
    command.env("HIGHWATER_DOUBLE_FLAW", "fills-hang").stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut worker = command.spawn().unwrap();
    let mut requests = worker.stdin.take().unwrap();
    writeln!(requests, r#"{{"Run": {{"device": "cuda:0", "case": "{FILLS}"}}}}"#).unwrap();
    let said = BufReader::new(worker.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert_eq!(said, "test double: stuck in a fill");
    drop(requests);
    let has_ended = eventually(|| worker.try_wait().unwrap()).is_some();
    let _ = (worker.kill(), worker.wait());
    assert!(has_ended);
}

#[cfg(unix)]
fn a_terminal_shows_the_case_in_progress() {
    let command = on_card("2048", "fills-hang", &["cuda", "--only", OFFSETS]);
    let mut session = crate::watch::pty::Session::start(command, 100, 24);
    session.wait_until(|session| session.text().contains(" 3/5 ") && session.text().contains(FILLS));
    session.press("\x03");
    assert!(!session.wait_for_exit().success());
}
