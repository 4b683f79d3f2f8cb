//! Why a backend has no devices, and installations that must still work.

use std::path::Path;

use highwater_core::UnavailableKind;

use crate::case::{Case, case};
use crate::double::{BOTH, CUDA, Double, ROCM};

pub fn cases() -> Vec<Case> {
    let mut cases = vec![
        case!(&CUDA, stub_library_is_a_reason).behind("stub"),
        case!(&CUDA, stub_ahead_of_the_driver_is_passed_over).behind("stub-first"),
        case!(&CUDA, driver_newer_than_cudarc_may_give_new_codes).with("HIGHWATER_DOUBLE_CUDA_VERSION", "99000"),
        case!(&ROCM, real_runtime_without_a_card_has_no_device)
            .without_doubles()
            .ignored_if(!Path::new("/usr/include/hip/hip_runtime_api.h").exists(), "install libamdhip64-dev")
            .ignored_if(Path::new("/dev/kfd").exists(), "this machine has an AMD card"),
    ];
    for double in BOTH {
        let is_linked = cfg!(highwater_hip_sys) && double.backend == "rocm";
        let linked = "hip-sys links to the runtime, so the program cannot start without it";
        let hides_rocm = double.backend == "cuda" || !Path::new("/opt/rocm").exists();
        cases.extend([
            case!(double, missing_library_is_a_reason)
                .behind("missing")
                .ignored_if(cfg!(highwater_hip_sys), linked)
                .ignored_if(!hides_rocm, "/opt/rocm cannot be hidden"),
            case!(double, missing_function_is_a_reason).behind("old").ignored_if(is_linked, linked),
            case!(double, no_device_is_a_reason).cards(""),
            case!(double, failed_start_is_a_reason),
        ]);
    }
    cases
}

#[track_caller]
fn assert_reason(double: &Double, kind: UnavailableKind, mentions: &str) {
    let unavailable = (double.discover)().err().unwrap();
    assert_eq!((unavailable.backend, unavailable.kind), (double.backend, kind), "{unavailable}");
    assert!(unavailable.reason.contains(mentions), "{unavailable}");
}

fn missing_library_is_a_reason(double: &Double) {
    assert_reason(double, UnavailableKind::MissingLibrary, double.pick("libcuda.so.1", "libamdhip64.so.7"));
}

fn stub_library_is_a_reason(cuda: &Double) {
    assert_reason(cuda, UnavailableKind::StubLibrary, "stub");
}

fn missing_function_is_a_reason(double: &Double) {
    assert_reason(double, UnavailableKind::OldDriver, double.pick("cuCtxSynchronize", "hipDeviceGetUuid"));
}

fn no_device_is_a_reason(double: &Double) {
    assert_reason(double, UnavailableKind::NoDevice, "VISIBLE_DEVICES");
}

fn real_runtime_without_a_card_has_no_device(rocm: &Double) {
    assert_reason(rocm, UnavailableKind::NoDevice, "no device");
}

fn failed_start_is_a_reason(double: &Double) {
    double.fail(double.pick("cuInit", "hipInit"), 803);
    assert_reason(double, UnavailableKind::Failed, "kernel module");
}

fn stub_ahead_of_the_driver_is_passed_over(cuda: &Double) {
    let [dev, _, _] = cuda.devices();
    let mut buffer = dev.alloc(4).unwrap();
    buffer.write(0, b"tide").unwrap();
    assert_eq!(buffer.to_vec().unwrap(), b"tide");
}

fn driver_newer_than_cudarc_may_give_new_codes(cuda: &Double) {
    let [dev, _, _] = cuda.devices();
    cuda.fail("cuMemAlloc_v2", 54_321);
    let message = dev.alloc(1).unwrap_err().to_string();
    assert!(message.contains("cuMemAlloc failed") && message.contains("54321"), "{message}");
}
