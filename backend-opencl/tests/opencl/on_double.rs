//! Cases that no installed driver shows. A process loads one library, so each runs in a child.

use std::env::{self, consts};
use std::process::Command;
use std::sync::LazyLock;

use highwater_backend_opencl::interop;
use highwater_core::{Device, DriverErrorKind, Error, Fit, MemoryKind, Pool, UnavailableKind, Uuid};
use libtest_mimic::{Failed, Trial};

use crate::devices;

const CASE: &str = "DOUBLE_CASE";
const SYSFS: &str = "HIGHWATER_SYSFS";

/// A case's name, the double's platforms, and the check.
const CASES: &[(&str, &str, fn())] = &[
    ("no_platform_is_a_reason", "", || refused(UnavailableKind::NoDevice, "no platform")),
    ("no_device_is_a_reason", "empty", || refused(UnavailableKind::NoDevice, "has a device")),
    ("old_device_is_a_reason", "empty old", || refused(UnavailableKind::OldDriver, "OpenCL 1.1")),
    ("failing_driver_is_a_reason", "broken", || refused(UnavailableKind::Failed, "CL_OUT_OF_HOST_MEMORY")),
    ("failing_platform_hides_no_other", "broken nvidia old empty integrated", lists_the_rest),
    ("lazy_buffer_refused_when_queued_fails_in_alloc", "nvidia", runs_out_in_alloc),
    ("lazy_buffer_refused_when_run_fails_in_alloc", "amd", runs_out_in_alloc),
    ("out_of_resources_on_a_sound_context_is_out_of_memory", "vague", runs_out_in_alloc),
    ("fault_that_stops_queueing_is_a_driver_error", "faulted", blames_the_driver),
    ("fault_that_shows_in_waits_is_a_driver_error", "faulted-late", blames_the_driver),
    ("amds_free_memory_is_in_the_reading_and_not_the_attribute", "amd nvidia", amd_reading),
    #[cfg(target_os = "linux")]
    ("amds_address_needs_one_card_that_matches", "amd", amd_address),
    #[cfg(target_os = "linux")]
    ("rusticl_that_states_only_an_apus_carve_out_uses_both_parts", "rusticl integrated", old_rusticl_apu),
    #[cfg(target_os = "linux")]
    ("rusticl_that_states_both_parts_counts_them_once", "rusticl-26", new_rusticl_apu),
    #[cfg(target_os = "linux")]
    ("rusticl_on_a_card_counts_no_host_memory", "rusticl", rusticl_card),
    ("full_card_refuses_though_its_driver_would_not", "evicting", runs_out_at_the_total),
    ("nvidia_extension_gives_its_attributes", "nvidia", nvidia_attributes),
    ("amd_extension_gives_its_attributes", "amd", amd_attributes),
    ("khronos_extensions_identify_an_integrated_card", "integrated", khronos_attributes),
    ("reading_needs_no_context", "full", reads_without_context),
    ("refused_release_is_kept_and_not_thrown", "crashed", keeps_refused_release),
    ("sync_waits_though_the_drivers_finish_does_not", "hasty", sync_ends_earlier_events),
    ("pinned_memory_is_aligned_though_the_mapping_is_not", "nvidia", pinned_memory_is_aligned),
    ("total_of_zero_is_unknown", "sizeless", total_is_unknown),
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
            child.env(SYSFS, folder.path());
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
    assert!(matches!(device.alloc(1), Err(Error::OutOfMemory(_))));
}

fn keeps_refused_release() {
    let device = device();
    drop(device.alloc(1024).unwrap());
    assert!(device.take_drop_error().unwrap().to_string().contains("clReleaseMemObject"));
}

fn sync_ends_earlier_events() {
    let device = device();
    let stream = device.create_stream().unwrap();
    for whole_device in [false, true] {
        let event = stream.record_event().unwrap();
        assert!(!event.is_done().unwrap());
        if whole_device { device.sync() } else { stream.sync() }.unwrap();
        assert!(event.is_done().unwrap());
    }
}

fn pinned_memory_is_aligned() {
    let device = device();
    let pool = Pool::builder(&device).build().unwrap();
    let mut host = pool.alloc_pinned(16 << 20).unwrap();
    assert_eq!(host.as_ptr().addr() % 64, 0);
    host.fill(1);
    drop(host);
    pool.trim().unwrap();
    assert_eq!((device.stats().leaked_bytes, device.take_drop_error().map(|error| error.to_string())), (0, None));
}

fn total_is_unknown() {
    let device = device();
    assert!(device.memory().unwrap_err().to_string().contains("a total of 0"));
    assert_eq!((device.total_global_memory(), device.will_fit(&[1 << 20])), (None, Fit::Unknown));
    assert!(matches!(Pool::builder(&device).limit_fraction(0.5).build(), Err(Error::Unsupported { .. })));
    Pool::builder(&device).limit(8 << 20).build().unwrap().alloc(1 << 20).unwrap();
}

fn blames_the_driver() {
    let device = device();
    let mut buffer = device.alloc(1024).unwrap();
    for failure in [device.sync(), buffer.write(0, &[1]), device.alloc(1024).map(drop)] {
        let Err(Error::Driver { error, .. }) = failure else { panic!("{failure:?}") };
        assert_eq!((error.kind, error.code), (DriverErrorKind::Other, Some(-5)));
        assert!(error.detail.contains("kernel"), "{error}");
    }
}

fn amd_reading() {
    let [amd, nvidia] = devices().unwrap().try_into().unwrap();
    let _buffer = amd.alloc(8 << 20).unwrap();
    let reading = amd.memory().unwrap();
    assert_eq!((reading.total_bytes, reading.available_bytes, reading.is_estimate), (64 << 20, Some(40 << 20), true));
    assert_eq!(amd.will_fit(&[40 << 20]), Fit::Yes);
    assert!(matches!(amd.will_fit(&[41 << 20]), Fit::No { .. }));
    assert_eq!((amd.available_global_memory(), nvidia.memory().unwrap().available_bytes), (None, None));
}

#[cfg(target_os = "linux")]
fn add_pci_device(address: &str, files: &[(&str, u64)]) -> std::path::PathBuf {
    let folder = std::path::Path::new(&env::var(SYSFS).unwrap()).join("bus/pci/devices").join(address);
    std::fs::create_dir_all(&folder).unwrap();
    files.iter().for_each(|(name, bytes)| std::fs::write(folder.join(name), format!("{bytes}\n")).unwrap());
    folder
}

#[cfg(target_os = "linux")]
fn amd_address() {
    let device = device();
    add_pci_device("0000:03:00.1", &[]);
    assert_eq!(device.pci_address(), None);
    add_pci_device("0002:c1:00.1", &[]);
    assert_eq!(device.pci_address().unwrap().to_string(), "0002:c1:00.1");
    add_pci_device("0003:c1:00.1", &[]);
    assert_eq!(device.pci_address(), None);
}

/// amdgpu's files for the double's device, with a table of metrics in that format.
#[cfg(target_os = "linux")]
fn add_amdgpu(metrics_format: Option<u8>) {
    add_pci_device("0000:00:02.0", &[("mem_info_vram_total", 64 << 20), ("mem_info_vram_used", 12 << 20)]);
    let folder = add_pci_device("0000:00:02.0", &[("mem_info_gtt_total", 64 << 20), ("mem_info_gtt_used", 4 << 20)]);
    if let Some(format) = metrics_format {
        std::fs::write(folder.join("gpu_metrics"), [[120, 0, format, 3].as_slice(), &[0xff; 116]].concat()).unwrap();
    }
}

#[cfg(target_os = "linux")]
fn assert_both_parts_serve_once(apu: &Device) {
    let reading = apu.memory().unwrap();
    assert_eq!((reading.total_bytes, reading.available_bytes, reading.is_estimate), (128 << 20, Some(112 << 20), true));
    assert_eq!((apu.properties().kind, apu.available_global_memory()), (MemoryKind::Unified, None));
    let _buffers = [48 << 20, 48 << 20, 16 << 20].map(|bytes| apu.alloc(bytes).unwrap());
    assert!(matches!(apu.alloc(1 << 20), Err(Error::OutOfMemory(_))));
}

#[cfg(target_os = "linux")]
fn old_rusticl_apu() {
    add_amdgpu(Some(2));
    let [apu, other_driver] = devices().unwrap().try_into().unwrap();
    assert_both_parts_serve_once(&apu);
    assert_eq!((apu.total_global_memory(), other_driver.memory().unwrap().total_bytes), (Some(64 << 20), 64 << 20));
}

#[cfg(target_os = "linux")]
fn new_rusticl_apu() {
    add_amdgpu(None);
    assert_both_parts_serve_once(&device());
}

#[cfg(target_os = "linux")]
fn rusticl_card() {
    add_amdgpu(Some(1));
    let card = device();
    assert_eq!((card.properties().kind, card.memory().unwrap().total_bytes), (MemoryKind::Device, 64 << 20));
}
