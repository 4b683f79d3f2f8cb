//! No file makes the readers, the analysis or the reports panic, hang or take much memory.
//!
//! `seeds` has a small file of each format: `cargo +nightly fuzz run read fuzz/corpus/read fuzz/seeds`.
#![no_main]

use highwater_explain::Recording;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let Ok(recording) = Recording::read(file) else { return };
    let explanation = recording.explain();
    let text = format!("{explanation}{}", explanation.compare(&explanation));
    assert!(!text.contains(|c: char| c.is_control() && c != '\n'));
    _ = (explanation.to_json(), recording.page(""));
    for device in &explanation.devices {
        assert_eq!(device.holders.iter().map(|holder| holder.bytes).sum::<u64>(), device.peak_requested_bytes);
        // A trace also has the request that the job died of.
        let last =
            device.failure.as_ref().filter(|it| it.is_final).map(|it| it.live_bytes.saturating_add(it.requested_bytes));
        let peak = device.peak_requested_bytes.max(last.unwrap_or(0));
        assert!(recording.trace(device.index).map_or(last.is_some(), |it| it.peak_requested_bytes() == peak));
    }
});
