//! Cases that no installed driver shows. A process loads one library, so each runs in a child.

use std::env::{self, consts};
use std::process::Command;
use std::sync::LazyLock;

use highwater_backend_opencl::interop;
use highwater_core::{Device, Error, MemoryKind, UnavailableKind, Uuid};
use libtest_mimic::{Failed, Trial};

use crate::devices;

const CASE: &str = "DOUBLE_CASE";

/// A case's name, the double's platforms, and the check.
const CASES: &[(&str, &str, fn())] = &[
    ("no_platform_is_a_reason", "", || refused(UnavailableKind::NoDevice, "no platform")),
    ("no_device_is_a_reason", "empty", || refused(UnavailableKind::NoDevice, "has a device")),
    ("old_device_is_a_reason", "empty old", || refused(UnavailableKind::OldDriver, "OpenCL 1.1")),
    ("failing_driver_is_a_reason", "broken", || refused(UnavailableKind::Failed, "CL_OUT_OF_HOST_MEMORY")),
    ("failing_platform_hides_no_other", "broken nvidia old empty integrated", lists_the_rest),
    ("lazy_buffer_refused_when_queued_fails_in_alloc", "nvidia", runs_out_in_alloc),
    ("lazy_buffer_refused_when_run_fails_in_alloc", "amd", runs_out_in_alloc),
    ("full_card_refuses_though_its_driver_would_not", "evicting", runs_out_at_the_total),
    ("nvidia_extension_gives_its_attributes", "nvidia", nvidia_attributes),
    ("amd_extension_gives_its_attributes", "amd", amd_attributes),
    ("khronos_extensions_identify_an_integrated_card", "integrated", khronos_attributes),
    ("reading_needs_no_context", "full", reads_without_context),
    ("refused_release_is_kept_and_not_thrown", "crashed", keeps_refused_release),
];

pub fn run_if_child() -> bool {
    let Ok(wanted) = env::var(CASE) else { return false };
    let (_, _, check) = CASES.iter().find(|(name, ..)| *name == wanted).unwrap();
    check();
    true
}

pub fn trials() -> impl Iterator<Item = Trial> {
    CASES.iter().map(|(name, platforms, _)| {
        Trial::test(format!("test_double::{name}"), move || {
            let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
            let library = folder.path().join(LIBRARY_NAME.as_str());
            std::fs::write(&library, LIBRARY.as_ref().map_err(Failed::clone)?)?;
            let mut child = Command::new(env::current_exe()?);
            run(child.env(CASE, name).env("DOUBLE_PLATFORMS", platforms).env("OPENCL_DYLIB_PATH", library))
        })
    })
}

static LIBRARY_NAME: LazyLock<String> = LazyLock::new(|| format!("double{}", consts::DLL_SUFFIX));

static LIBRARY: LazyLock<Result<Vec<u8>, Failed>> = LazyLock::new(|| {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    let library = folder.path().join(LIBRARY_NAME.as_str());
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/double/driver.rs");
    run(Command::new("rustc")
        .args(["--edition=2021", "--crate-type=cdylib", "-Cstrip=debuginfo", source, "-o"])
        .arg(&library))?;
    Ok(std::fs::read(library)?)
});

fn run(command: &mut Command) -> Result<(), Failed> {
    let output = command.output()?;
    if output.status.success() {
        Ok(())
    } else {
        Err(format!("{}: {}", output.status, String::from_utf8_lossy(&output.stderr)).into())
    }
}

fn device() -> Device {
    devices().unwrap().remove(0)
}

fn refused(kind: UnavailableKind, words: &str) {
    let refusal = devices().unwrap_err();
    assert!(refusal.kind == kind && refusal.reason.contains(words), "{refusal:?}");
}

fn lists_the_rest() {
    let names: Vec<_> = devices().unwrap().iter().map(|device| device.device_name().unwrap()).collect();
    assert_eq!(names, ["nvidia test double", "integrated test double"]);
}

fn runs_out_in_alloc() {
    let device = device();
    let first = device.alloc(40 << 20).unwrap();
    // Within the total, so that it is the driver that refuses.
    assert!(matches!(device.alloc(24 << 20), Err(Error::OutOfMemory(_))));
    assert!(matches!(device.alloc(50 << 20), Err(Error::TooLarge { .. })));
    assert_eq!(device.bytes_in_use(), 40 << 20);
    device.alloc(1024).unwrap();
    drop(first);
    device.alloc(40 << 20).unwrap();
}

fn runs_out_at_the_total() {
    let device = device();
    let [first, _second] = [40 << 20, 24 << 20].map(|bytes| device.alloc(bytes).unwrap());
    assert!(matches!(device.alloc(1), Err(Error::OutOfMemory(_))));
    drop(first);
    device.alloc(40 << 20).unwrap();
}

fn nvidia_attributes() {
    let device = device();
    assert_eq!((device.warp_size(), device.max_registers_per_block()), (Some(32), Some(65536)));
    assert_eq!(device.pci_address().unwrap().to_string(), "0002:3b:05.1");
    assert_eq!((device.uuid(), device.gcn_arch(), device.image_pitch_alignment()), (None, None, None));
    assert_eq!((device.compute_version().unwrap(), device.api_version().unwrap()), ("2.0".into(), "3.0".into()));
    assert_eq!(device.max_clock_rate(), Some(1_980_000));
    let properties = device.properties();
    assert_eq!((properties.kind, properties.alignment_bytes, properties.overcommits), (MemoryKind::Device, 512, false));
}

fn amd_attributes() {
    let device = device();
    assert_eq!(
        (device.device_name().unwrap(), device.gcn_arch().unwrap()),
        ("Radeon test double".into(), "gfx90a".into())
    );
    assert_eq!((device.warp_size(), device.image_pitch_alignment()), (Some(64), Some(4096)));
    assert_eq!(
        (device.max_registers_per_block(), device.available_global_memory(), device.pci_address()),
        (None, None, None)
    );
}

fn khronos_attributes() {
    let device = device();
    assert_eq!(device.uuid(), Some(Uuid(std::array::from_fn(|index| index as u8 + 1))));
    assert_eq!(device.pci_address().unwrap().to_string(), "0000:00:02.0");
    assert_eq!((device.warp_size(), device.properties().kind), (None, MemoryKind::Unified));
    assert!(device.memory().unwrap().is_host_memory);
}

fn reads_without_context() {
    let device = device();
    let reading = device.memory().unwrap();
    assert_eq!((reading.total_bytes, reading.available_bytes), (64 << 20, None));
    device.sync().unwrap();
    assert!(interop::context(&device).unwrap_err().to_string().contains("clCreateContext"));
}

fn keeps_refused_release() {
    let device = device();
    drop(device.alloc(1024).unwrap());
    assert!(device.take_drop_error().unwrap().to_string().contains("clReleaseMemObject"));
}
