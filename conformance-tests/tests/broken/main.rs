//! The suite passes a sound backend that it has never seen, and fails each flaw put into it.

mod toy;

use highwater_conformance_tests::{Outcome, cases, failures};
use highwater_core::Device;
use toy::{Flaw, shared_toy, toy};

#[track_caller]
fn assert_passes(device: &Device, prefix: &str) {
    let failed = failures(device, prefix);
    assert!(failed.is_empty(), "{failed:#?}");
}

#[track_caller]
fn assert_caught(device: &Device, case: &str, message: &str) {
    let failed = failures(device, case);
    assert!(matches!(&failed[..], [failure] if failure.message.contains(message)), "{case}: {failed:#?}");
}

/// Another process that grows by 16 MiB at each of the first 30 readings, and then rests.
fn growing(reading: u64) -> u64 {
    reading.min(30) << 24
}

/// Another process that now and then takes 64 MiB for the length of one reading.
fn flickering(reading: u64) -> u64 {
    if reading.is_multiple_of(17) { 64 << 20 } else { 0 }
}

#[test]
fn a_sound_backend_passes() {
    assert_passes(&toy(Flaw::None), "");
}

#[test]
fn memory_usage_passes_in_a_half_used_granule() {
    let device = toy(Flaw::None);
    let _half = device.alloc(1 << 20).unwrap();
    assert_passes(&device, "memory_usage::uint8");
}

#[test]
fn memory_usage_passes_while_other_processes_move_the_figure() {
    for others in [growing, flickering] {
        assert_passes(&shared_toy(Flaw::None, others), "memory_usage");
    }
}

#[test]
fn a_leak_on_free_is_caught() {
    assert_caught(&toy(Flaw::LeaksOnFree), "memory_usage::uint8", "does not follow allocations");
    assert_caught(&toy(Flaw::LeaksOnFree), "runs_out_of_memory_and_recovers", "after freeing them");
}

#[test]
fn a_constant_available_figure_is_caught() {
    assert_caught(&toy(Flaw::ConstantAvailable), "memory_usage::float32", "does not follow allocations");
}

#[test]
fn a_constant_vulkan_budget_is_caught_though_it_is_an_estimate() {
    assert_caught(&toy(Flaw::ConstantBudget), "memory_usage::float32", "does not follow allocations");
}

#[test]
fn other_processes_do_not_hide_a_flaw() {
    for flaw in [Flaw::LeaksOnFree, Flaw::ConstantAvailable] {
        assert_caught(&shared_toy(flaw, flickering), "memory_usage::float32", "does not follow allocations");
    }
}

#[test]
fn an_ignored_offset_is_caught() {
    for (call, case) in [
        ("write", "writes_keep_to_their_offsets"),
        ("read", "reads_keep_to_their_offsets"),
        ("copy's source", "copies_keep_to_their_offsets"),
        ("copy's target", "copies_keep_to_their_offsets"),
        ("fill", "fills_keep_to_their_offsets"),
    ] {
        assert_caught(&toy(Flaw::IgnoresOffsetIn(call)), case, "is wrong");
    }
}

#[test]
fn a_fill_rounded_up_to_words_is_caught() {
    assert_caught(&toy(Flaw::FillsWholeWords), "fills_keep_to_their_offsets", "is wrong");
}

#[test]
fn an_attribute_in_the_wrong_unit_is_caught() {
    assert_caught(&toy(Flaw::ClockInMegahertz), "attributes_agree", "kHz");
}

#[test]
fn a_clock_of_one_megahertz_passes() {
    assert_passes(&toy(Flaw::SlowClock), "attributes_agree");
}

#[test]
fn a_known_fault_excuses_only_its_version_and_its_cases() {
    let [faulty, later] = ["Oclgrind 21.10", "Oclgrind 21.10.1"].map(|version| toy(Flaw::Version(version)));
    let outcome = as_guest(&faulty, "many_threads_share_the_device");
    assert!(matches!(&outcome, Outcome::Skipped(reason) if reason.contains("Oclgrind 21.10")), "{outcome:?}");
    assert_eq!(as_guest(&faulty, "drops_in_any_order_on_any_thread"), Outcome::Passed);
    assert_eq!(as_guest(&later, "many_threads_share_the_device"), Outcome::Passed);
}

#[test]
fn running_out_as_another_error_is_caught() {
    assert_caught(&toy(Flaw::HidesOutOfMemory), "runs_out_of_memory_and_recovers", "expected Error::OutOfMemory");
}

#[test]
fn a_failed_drop_is_caught() {
    assert_caught(&toy(Flaw::FailsToFree), "create::float32", "a drop failed");
}

#[test]
fn a_wait_that_does_nothing_is_caught() {
    let device = toy(Flaw::IgnoresWaits);
    assert_caught(&device, "a_stream_that_waits_for_an_event_finishes_after_it", "finished first");
    assert_caught(&device, "work_after_a_wait_sees_all_that_came_before_the_event", "ran before the event");
}

#[allow(clippy::unwrap_used, reason = "clippy does not know that this is a test")]
fn as_guest(device: &Device, name: &str) -> Outcome {
    cases(None).iter().find(|case| case.name() == name).unwrap().run_within(device, u64::MAX)
}

#[test]
fn a_guest_does_not_blame_the_driver_for_a_process_that_never_rests() {
    let device = shared_toy(Flaw::None, |reading| reading << 20);
    assert_caught(&device, "memory_usage::float32", "does not follow allocations");
    assert!(matches!(as_guest(&device, "memory_usage::float32"), Outcome::Inconclusive(_)));
}

#[test]
fn a_guest_tries_again_once_the_other_process_rests() {
    // Three readings in each of the first attempt's 48 rounds, and one before them.
    let device = shared_toy(Flaw::None, |reading| reading.min(145) << 20);
    assert_eq!(as_guest(&device, "memory_usage::float32"), Outcome::Passed);
}

#[test]
fn a_guest_catches_a_constant_figure_with_little_memory() {
    let device = toy(Flaw::ConstantAvailable);
    assert!(matches!(as_guest(&device, "memory_usage::float64"), Outcome::Failed(_)));
    assert!(device.stats().peak_reserved_bytes <= 64 << 20);
}

#[test]
fn a_guest_never_fills_the_device() {
    let device = toy(Flaw::None);
    assert!(matches!(as_guest(&device, "runs_out_of_memory_and_recovers"), Outcome::Skipped(_)));
    assert_eq!(device.stats().allocations, 0);
}
