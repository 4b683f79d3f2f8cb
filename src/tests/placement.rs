//! Placements, on made-up machines and on simulated cards.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::fake::{Fake, card, found};
use super::{HOST, machine};
use crate::placement::place_on;
use crate::sim::Sim;
use crate::{Allocator, Backing, Cause, Device, Fit, MemoryKind, Placement, Pool, Target, place};

#[path = "../../tests/machine/loading.rs"]
mod loading;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

fn ends(placement: &Placement) -> Vec<usize> {
    placement.shares.iter().map(|share| share.layers.end).collect()
}

#[test]
fn one_card_under_two_apis_counts_once() {
    let machine = machine(&[
        ("cuda", || found(&[card(1, 24, Some(20)), card(2, 8, Some(8))])),
        ("opencl", || found(&[card(1, 24, None)])),
        ("cpu", HOST),
    ]);
    let [first, again, other] = ["cuda:0", "opencl:0", "cuda:1"].map(|id| machine.device(id).unwrap());
    let targets = [Target::new(&first).at_most(12 * GIB), Target::new(&again), Target::new(&other)];
    let placement = place_on(machine, &[&[GIB][..]; 30], &targets).unwrap();
    assert_eq!(ends(&placement), [12, 20, 28]);
    assert_eq!(
        placement.to_string(),
        "cuda:0 gets layers 0 to 11, and takes 12.0 GiB in all.\n\
         opencl:0 gets layers 12 to 19, and takes 8.0 GiB in all.\n\
         cuda:1 gets layers 20 to 27, and takes 8.0 GiB in all.\n\
         There is no place for layers 28 to 29. It does not fit: at least 2.0 GiB is missing on cuda:1."
    );
}

#[test]
fn an_integrated_gpu_and_the_cpu_count_once_and_keep_to_their_own_figures() {
    let machine =
        machine(&[("vulkan", || found(&[Fake { kind: MemoryKind::Unified, ..card(1, 64, Some(60)) }])), ("cpu", HOST)]);
    let [gpu, cpu] = ["vulkan", "cpu"].map(|id| machine.device(id).unwrap());
    let placed = |cpu: Target<'_>| place_on(machine, &[&[GIB][..]; 120], &[Target::new(&gpu), cpu]).unwrap();
    let plain = placed(Target::new(&cpu));
    assert_eq!(ends(&plain), [60, 115]);
    assert!(matches!(plain.fit, Fit::No { shortfall_bytes, .. } if shortfall_bytes == 5 * GIB));
    // What the CPU must hold, and leave, is set aside before the GPU is filled.
    assert_eq!(ends(&placed(Target::new(&cpu).besides(&[70 * GIB]).headroom(5 * GIB))), [40, 40]);
}

#[test]
fn a_device_without_a_figure_gets_only_what_it_is_given() {
    let (blind, seeing) = (Sim::builder(8 * GIB).without_available_figure().build(), Sim::new(2 * GIB));
    let placed = |count, first| place(&vec![GIB; count], &[first, Target::new(seeing.device())]).unwrap();
    let [few, many] = [2, 3].map(|count| placed(count, Target::new(blind.device())));
    assert_eq!((few.fit, many.fit, many.shares[0].taken_bytes), (Fit::Yes, Fit::Unknown, None));
    assert!(many.to_string().contains("nothing says how much memory it has"), "{many}");
    assert_eq!(ends(&placed(7, Target::new(blind.device()).at_most(5 * GIB))), [5, 7]);
    assert_eq!(ends(&placed(20, Target::new(blind.device()).at_most(u64::MAX))), [8, 10]);
}

#[test]
fn a_no_names_what_is_in_the_way() {
    let [small, large] = [GIB, 8 * GIB].map(|bytes| Sim::builder(bytes).max_allocation_bytes(4 * GIB).build());
    let pool = Pool::builder(large.device()).limit(2 * GIB).build().unwrap();
    let no = |layers: &[u64], targets: &[Target<'_>]| match place(layers, targets).unwrap() {
        Placement { fit: Fit::No { shortfall_bytes, cause, .. }, short: Some(short), .. } => {
            (shortfall_bytes, cause, short)
        }
        other => panic!("{other}"),
    };
    let (first, second) = (Target::new(small.device()), Target::new(large.device()));
    let crowded = [first.clone().besides(&[3 * GIB]), second.clone()];
    assert_eq!(no(&[GIB], &crowded), (2 * GIB, Cause::OwnUse, small.device().clone()));
    assert_eq!(no(&[GIB; 4], &[first.clone(), Target::new(&pool)]), (GIB, Cause::Limit, large.device().clone()));
    assert_eq!(no(&[5 * GIB], std::slice::from_ref(&second)), (GIB, Cause::TooLarge, large.device().clone()));
    assert_eq!(no(&[u64::MAX; 3], &[first.headroom(u64::MAX)]).1, Cause::TooLarge);
    assert!(place(&[GIB], &[]).is_err() && place(&[GIB], &[second, Target::new(&pool)]).is_err());
}

#[derive(Clone, Debug)]
struct Card {
    capacity_mib: u64,
    others_mib: u64,
    max_allocations: Option<u64>,
    /// Whether it is the card before it, under another API.
    is_shared: bool,
    pool: Option<(Backing, Option<u64>)>,
    besides: Vec<u64>,
}

/// Above half of the driver's granule, since no forecast sees what is left of one that smaller buffers share.
fn tensors(count: std::ops::Range<usize>) -> impl Strategy<Value = Vec<u64>> {
    prop::collection::vec(prop_oneof![MIB + 1..4 * MIB, 4 * MIB..40 * MIB], count)
}

fn any_card() -> impl Strategy<Value = Card> {
    let backing = prop::sample::select(vec![Backing::Blocks, Backing::Pages]);
    let pool = prop::option::of((backing, prop::option::of(100..400_u64)));
    (250..600_u64, 0..50_u64, prop::option::of(8..30_u64), any::<bool>(), pool, tensors(0..2)).prop_map(
        |(capacity_mib, others_mib, max_allocations, is_shared, pool, besides)| Card {
            capacity_mib,
            others_mib,
            max_allocations,
            is_shared,
            pool,
            besides,
        },
    )
}

fn build(cards: &[Card]) -> Vec<Box<dyn Allocator>> {
    let mut last: Option<Sim> = None;
    let one = |card: &Card| -> Box<dyn Allocator> {
        let device: Device = match last.as_ref().filter(|_| card.is_shared) {
            Some(sim) => sim.through_another_api(),
            None => {
                let sim =
                    Sim::builder(card.capacity_mib * MIB).max_allocations(card.max_allocations.unwrap_or(u64::MAX));
                let sim = last.insert(sim.build());
                sim.set_others_bytes(card.others_mib * MIB);
                sim.device().clone()
            }
        };
        let Some((backing, limit_mib)) = card.pool else { return Box::new(device) };
        let builder = Pool::builder(&device).backing(backing);
        Box::new(limit_mib.map_or(builder.clone(), |mib| builder.limit(mib * MIB)).build().unwrap())
    };
    cards.iter().map(one).collect()
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::with_cases(300) })]

    #[test]
    fn what_is_placed_loads_and_no_full_device_takes_one_more(
        cards in prop::collection::vec(any_card(), 1..5),
        layers in prop::collection::vec(tensors(1..4), 1..50),
    ) {
        for probed in (0..cards.len()).map(Some).chain([None]) {
            let allocators = build(&cards);
            let sources = Vec::from_iter(allocators.iter().zip(&cards).map(|(from, card)| (&**from, &card.besides[..])));
            let targets = Vec::from_iter(sources.iter().map(|(from, besides)| Target::new(*from).besides(besides)));
            let placement = place(&layers, &targets).unwrap();
            prop_assert_eq!(placement.fit == Fit::Yes, placement.unplaced.is_empty());
            loading::load(&placement, &layers, &sources, probed);
        }
    }
}

#[test]
fn headroom_and_at_most_hold_and_count_in_what_is_missing() {
    let card = Sim::new(GIB);
    let placed = |layer: u64, target: Target<'_>| place(&[layer], &[target]).unwrap().to_string();
    let text = placed(GIB, Target::new(card.device()).headroom(4 * GIB));
    assert!(text.contains("4.0 GiB is missing") && text.ends_with("after 4.0 GiB of headroom."), "{text}");
    let limited = Pool::builder(card.device()).limit(512 * MIB).build().unwrap();
    let text = placed(1536 * MIB, Target::new(&limited));
    assert!(text.ends_with("at least 1.0 GiB higher, and the device itself lacks 512.0 MiB."), "{text}");
    // It would share a block of 16 MiB.
    let pool = Pool::builder(card.device()).backing(Backing::Blocks).build().unwrap();
    let text = placed(3 * MIB, Target::new(&pool).at_most(10 * MIB));
    assert!(text.contains("needs 6.0 MiB more than `at_most` allows"), "{text}");
}

#[test]
fn the_idle_memory_of_other_pools_counts_as_room() {
    let card = Sim::new(8 * GIB);
    let [pool, idle] = [(); 2].map(|()| Pool::builder(card.device()).build().unwrap());
    drop(idle.alloc(4 * GIB).unwrap());
    for target in [Target::new(card.device()), Target::new(&pool)] {
        let placed = |target| place(&[GIB; 7], &[target]).unwrap();
        let all = placed(target.clone().headroom(GIB));
        assert_eq!((all.fit, ends(&all), all.shares[0].taken_bytes), (Fit::Yes, vec![7], Some(7 * GIB)));
        assert_eq!(ends(&placed(target.at_most(6 * GIB))), [6]);
    }
}
