//! Discovery and borrowed readings, on made-up machines.

#[cfg(feature = "wgpu")]
mod adapters;
#[cfg(unix)]
mod corrections;
mod fake;
mod placement;
#[cfg(unix)]
mod processes;
#[cfg(unix)]
mod tree;

use fake::{Fake, card, found};

use crate::kernel::Kernel;
use crate::registry::{Backend, Discover, Registry};
use crate::{Error, MemoryKind, Unavailable, UnavailableKind, cards};

const HOST: Discover = || found(&[Fake { kind: MemoryKind::Host, ..card(0, 128, Some(115)) }]);
const NO_FILES: Kernel = Kernel("/nonexistent");
const NEVER_LOADED: Discover = || panic!("this backend was not asked for");

fn machine(backends: &[(&'static str, Discover)]) -> Registry {
    let backends = backends.iter().map(|&(name, discover)| Backend::new(name, Some(discover)));
    Registry { backends: backends.collect::<Vec<_>>().leak(), kernel: NO_FILES }
}

/// The reading's available GiB, and who lent it.
fn available(machine: Registry, id: &str) -> (Option<u64>, Option<String>) {
    let reading = machine.device(id).unwrap().memory().unwrap();
    (reading.available_bytes.map(|bytes| bytes >> 30), reading.borrowed_from)
}

#[test]
fn an_id_gives_the_same_device_and_loads_no_other_backend() {
    let machine = machine(&[
        ("cuda", NEVER_LOADED),
        ("vulkan", || found(&[card(1, 8, Some(7)), card(2, 8, Some(3))])),
        ("cpu", NEVER_LOADED),
    ]);
    assert_eq!(machine.device("vulkan").unwrap(), machine.device("vulkan:0").unwrap());
    assert_ne!(machine.device("vulkan:1").unwrap(), machine.device("vulkan:0").unwrap());
    assert_eq!(available(machine, "vulkan:1"), (Some(3), None));
}

#[test]
fn the_cpu_has_no_index_in_its_id() {
    assert_eq!(machine(&[("cpu", HOST)]).device("cpu:0").unwrap().id(), "cpu");
}

#[test]
fn an_unknown_name_gets_the_choices() {
    let machine = machine(&[("cuda", || found(&[card(1, 8, None), card(2, 8, None)])), ("cpu", NEVER_LOADED)]);
    for name in ["cuda:2", "cuda:", "cuda:-1", "cuda:0:0", "cuda:99999999999999999999"] {
        let message = machine.device(name).unwrap_err().to_string();
        assert_eq!(message, format!("there is no device {name:?}: choose from cuda:0, cuda:1"));
    }
    for name in ["gpu:0", "", "CUDA"] {
        assert!(machine.device(name).unwrap_err().to_string().ends_with("choose from cuda, cpu"));
    }
}

#[test]
fn a_backend_that_is_not_compiled_in_names_its_feature() {
    let machine = Registry { backends: vec![Backend::new("rocm", None)].leak(), kernel: NO_FILES };
    let Err(Error::Unavailable(missing)) = machine.device("rocm:0") else { panic!("rocm opened") };
    assert_eq!(missing.kind, UnavailableKind::NotCompiled);
    assert!(missing.reason.contains("\"rocm\" feature"), "{missing}");
}

#[test]
fn one_card_through_three_backends_lends_its_reading_but_not_its_attribute() {
    let machine = machine(&[
        ("cuda", || found(&[card(2, 80, Some(11)), card(1, 80, Some(60))])),
        ("vulkan", || found(&[card(1, 80, Some(59))])),
        ("opencl", || found(&[card(1, 79, None), card(3, 8, None)])),
    ]);
    let devices = ["cuda:1", "vulkan:0", "opencl:0"].map(|id| machine.device(id).unwrap());
    assert_eq!(cards(&devices), [devices.to_vec()]);
    assert_eq!(available(machine, "opencl:0"), (Some(60), Some("cuda:1".into())));
    assert_eq!(available(machine, "opencl:1"), (None, None));
    let reading = devices[2].memory().unwrap();
    assert_eq!((reading.total_bytes >> 30, reading.is_estimate), (79, false));
    assert_eq!(devices[2].available_global_memory(), None);
}

#[test]
fn a_missing_backend_and_a_failing_device_hide_nothing_else() {
    let machine = machine(&[
        ("cuda", || found(&[Fake { is_broken: true, ..card(1, 80, None) }, card(2, 80, Some(5))])),
        ("rocm", || Err(Unavailable::new("rocm", UnavailableKind::MissingLibrary, "no library"))),
        ("vulkan", || found(&[card(1, 80, Some(59))])),
        ("opencl", || found(&[card(1, 80, None)])),
    ]);
    assert!(machine.device("cuda:0").unwrap().memory().is_err());
    assert_eq!(available(machine, "cuda:1"), (Some(5), None));
    assert_eq!(available(machine, "opencl:0"), (Some(59), Some("vulkan:0".into())));
}

#[test]
fn a_card_is_unknown_only_if_no_route_has_a_figure() {
    let machine = machine(&[
        ("cuda", || found(&[card(1, 8, None), card(2, 8, None)])),
        ("vulkan", || found(&[card(1, 8, None), card(2, 8, Some(5))])),
        ("opencl", NEVER_LOADED),
    ]);
    assert_eq!([available(machine, "cuda:0"), available(machine, "vulkan:0")], [(None, None), (None, None)]);
    assert_eq!(available(machine, "cuda:1"), (Some(5), Some("vulkan:1".into())));
}

#[test]
fn a_slice_never_gets_its_parents_figure() {
    let machine = machine(&[
        ("cuda", || found(&[card(1, 80, Some(70))])),
        ("opencl", || found(&[Fake { is_partition: true, ..card(1, 10, None) }])),
    ]);
    assert_eq!(available(machine, "opencl"), (None, None));
}

#[test]
fn unified_memory_reads_as_what_the_host_can_give() {
    let machine =
        machine(&[("cuda", || found(&[Fake { kind: MemoryKind::Unified, ..card(1, 120, Some(41)) }])), ("cpu", HOST)]);
    let device = machine.device("cuda").unwrap();
    assert_eq!(device.available_global_memory(), Some(41 << 30));
    assert_eq!(available(machine, "cuda"), (Some(115), Some("cpu".into())));
    let reading = device.memory().unwrap();
    assert!(reading.is_estimate && reading.is_host_memory);
}

#[test]
fn an_integrated_gpu_keeps_its_budget_and_is_marked_as_the_hosts_ram() {
    let machine =
        machine(&[("vulkan", || found(&[Fake { kind: MemoryKind::Unified, ..card(1, 64, Some(9)) }])), ("cpu", HOST)]);
    assert_eq!(available(machine, "vulkan"), (Some(9), None));
    assert!(machine.device("vulkan").unwrap().memory().unwrap().is_host_memory);
}

#[test]
fn a_software_device_borrows_the_hosts_figure_up_to_its_total() {
    let machine = machine(&[
        ("cuda", NEVER_LOADED),
        ("opencl", || found(&[2, 120].map(|total| Fake { kind: MemoryKind::Host, ..card(0, total, None) }))),
        ("cpu", HOST),
    ]);
    assert_eq!(available(machine, "opencl:0"), (Some(2), Some("cpu".into())));
    assert_eq!(available(machine, "opencl:1"), (Some(115), Some("cpu".into())));
    assert!(machine.device("opencl").unwrap().memory().unwrap().is_estimate);
}

#[test]
fn a_host_with_no_figure_does_not_ask_itself() {
    let machine = machine(&[("cpu", || found(&[Fake { kind: MemoryKind::Host, ..card(0, 8, None) }]))]);
    assert_eq!(available(machine, "cpu"), (None, None));
}
