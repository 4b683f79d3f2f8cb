//! What stands between a CUDA card's free memory and this process: its context, and an MPS client's limit.

use highwater::Target;
use highwater_core::{Cause, Device, Error, Fit, OutOfMemory, Pool};

use crate::MIB;
use crate::case::{Case, case};
use crate::double::{CUDA, Double};

const GIB: u64 = 1 << 30;
const MPS_LIMIT: &str = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT";
const PROCESSES: &str = "HIGHWATER_DOUBLE_CUDA_PROCESSES";

pub fn cases() -> Vec<Case> {
    vec![
        case!(&CUDA, context_that_is_still_to_come_counts).cards("24576"),
        case!(&CUDA, count_before_the_context_is_sure_to_fit).cards("24576"),
        case!(&CUDA, placement_makes_no_context_and_leaves_room_for_each).cards("2048,4096"),
        case!(&CUDA, context_is_never_more_than_is_in_use).cards("2048"),
        case!(&CUDA, shortfall_covers_a_context_that_is_still_to_come).cards("24576").with(PROCESSES, "0:c:9:24276"),
        case!(&CUDA, own_context_is_no_other_user).cards("2048,24576").with(PROCESSES, "1:c:9:700"),
        case!(&CUDA, other_allocator_here_is_no_other_process).cards("24576"),
        case!(&CUDA, mps_limit_holds_with_or_without_a_context).cards("81920,81920").with(MPS_LIMIT, "0=4G"),
        case!(&CUDA, mps_limit_names_a_card_by_number_or_uuid)
            .cards("81920,81920,81920,81920:no-mps,256")
            .with(MPS_LIMIT, "GPU-D0D1D2D3-d4d5-d6d7-d8d9-dadbdcddde01=2GB,0=512MB,2=lots,3=1G,4=1G"),
        case!(&CUDA, figure_of_a_card_that_holds_the_hosts_cache_is_an_estimate).cards("256:understated,256"),
    ]
}

fn report(dev: &Device, bytes: u64) -> OutOfMemory {
    let Err(Error::OutOfMemory(report)) = dev.alloc(bytes) else { panic!("it fitted") };
    *report
}

/// The total and available MiB.
fn read(dev: &Device) -> (u64, u64) {
    let reading = dev.memory().unwrap();
    (reading.total_bytes / MIB, reading.available_bytes.unwrap() / MIB)
}

fn context_that_is_still_to_come_counts(cuda: &Double) {
    let [dev] = cuda.devices();
    let (pool, nearly_all) = (Pool::builder(&dev).build().unwrap(), 24_371 * MIB);
    let answers = |bytes| [dev.will_fit(&[bytes]), pool.will_fit(&[bytes])];
    assert_eq!([answers(23 * GIB), answers(nearly_all)], [[Fit::Yes; 2], [Fit::Unknown; 2]]);
    assert!(matches!(answers(25 * GIB), [Fit::No { .. }, Fit::No { .. }]));
    assert!(!cuda.has_context(0));
    report(&dev, nearly_all);
    assert!(matches!(answers(nearly_all), [Fit::No { .. }, Fit::No { .. }]));
    assert_eq!(answers(24_052 * MIB), [Fit::Yes; 2]);
}

fn count_before_the_context_is_sure_to_fit(cuda: &Double) {
    let [dev] = cuda.devices();
    let pool = Pool::builder(&dev).build().unwrap();
    let count = pool.how_many_fit(&[14 * GIB], &[64 * MIB], 0).unwrap().unwrap();
    assert!(!cuda.has_context(0));
    let _held = (pool.alloc(14 * GIB).unwrap(), Vec::from_iter((0..count).map(|_| pool.alloc(64 * MIB).unwrap())));
    // The context may take 656 MiB, and takes 524.
    assert!(pool.how_many_fit(&[], &[64 * MIB], 0).unwrap() <= Some(3));
}

fn placement_makes_no_context_and_leaves_room_for_each(cuda: &Double) {
    let [first, second] = cuda.devices();
    let pool = Pool::builder(&second).build().unwrap();
    let layers = Vec::from_iter((0..30).map(|layer| (180 + layer % 3 * 20) * MIB));
    let placement = highwater::place(&layers, &[Target::new(&first), Target::new(&pool)]).unwrap();
    assert!(!cuda.has_context(0) && !cuda.has_context(1));
    assert_eq!(placement.to_string().matches("with up to 656.0 MiB for its context").count(), 3, "{placement}");
    assert_eq!([0, 1].map(|index| placement.shares[index].layers.clone()), [0..7, 7..24]);
    let load = |layer| if layer < 7 { first.alloc(layers[layer]) } else { pool.alloc(layers[layer]) };
    let _loaded = (0..24).map(load).collect::<Result<Vec<_>, _>>().unwrap();
    assert!(first.alloc(layers[7]).is_err() && pool.alloc(layers[24]).is_err());
}

fn context_is_never_more_than_is_in_use(cuda: &Double) {
    let [dev] = cuda.devices();
    let _held = dev.alloc(200 * MIB).unwrap();
    assert_eq!(report(&dev, 4 * GIB).context_bytes, Some(524 * MIB));
}

fn shortfall_covers_a_context_that_is_still_to_come(cuda: &Double) {
    let [dev] = cuda.devices();
    let report = report(&dev, 2 * MIB);
    assert_eq!(report.cause, Cause::OtherUsers);
    assert!((226 * MIB..GIB / 2).contains(&report.shortfall_bytes.unwrap()), "{report}");
    assert!(report.to_string().contains("\n  context up to"), "{report}");
}

fn own_context_is_no_other_user(cuda: &Double) {
    let [small, shared] = cuda.devices();
    // The second lacks 1 GiB, of which its neighbour holds only 700 MiB.
    for report in [report(&small, 1800 * MIB), report(&shared, 24_376 * MIB)] {
        let text = report.to_string();
        assert!(report.cause == Cause::OwnUse && text.contains("\n  context up to"), "{text}");
    }
    assert!(report(&small, 1800 * MIB).to_string().contains("the driver's context holds what is missing"));
}

fn other_allocator_here_is_no_other_process(cuda: &Double) {
    let ([dev], [same_card]) = (cuda.devices(), cuda.devices());
    let _held = same_card.alloc(20 * GIB).unwrap();
    let text = report(&dev, 8 * GIB).to_string();
    assert!(text.contains("other allocators in this process"), "{text}");
}

fn mps_limit_holds_with_or_without_a_context(cuda: &Double) {
    let [limited, whole] = cuda.devices();
    assert_eq!([read(&limited), read(&whole)], [(4096, 4096), (81920, 81920)]);
    assert!(matches!(limited.will_fit(&[5 * GIB]), Fit::No { cause: Cause::OwnUse, .. }));
    assert!(!cuda.has_context(0));
    let _held = limited.alloc(GIB).unwrap();
    assert_eq!(read(&limited), (4096, 2548));
    assert_eq!(report(&limited, 3 * GIB).cause, Cause::OwnUse);
    assert_eq!(limited.total_global_memory(), Some(80 * GIB));
}

fn mps_limit_names_a_card_by_number_or_uuid(cuda: &Double) {
    assert_eq!(cuda.devices().map(|dev| read(&dev).1), [512, 2048, 81920, 81920, 256]);
}

fn figure_of_a_card_that_holds_the_hosts_cache_is_an_estimate(cuda: &Double) {
    let devices = cuda.devices();
    assert_eq!(devices.each_ref().map(|dev| dev.memory().unwrap().is_estimate), [true, false]);
    assert_eq!(devices[0].alloc(150 * MIB).unwrap().len(), 150 * MIB);
}
