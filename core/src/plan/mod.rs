//! Deciding how to serve a miss. [`plan`] is a pure function: no driver, no lock, no clock.
//!
//! It gives one step at a time. `execute` carries each out and asks again, until a step yields the
//! memory or fails. `forecast` reads the same steps for `will_fit`. From cheapest to dearest:
//!
//! 1. an idle range that the stream freed, or whose last use has finished;
//! 2. several such ranges side by side, or new memory, as the growth policy says;
//! 3. if memory is short, a busy stream's, with a wait on the device;
//! 4. a wait on the host, where memory must go back to the driver or change its address.

mod blocks;
mod forecast;
mod frontier;
mod pages;
mod pieces;

pub use blocks::choose_idle_blocks;
pub use forecast::{Driver, Spare, forecast};

use crate::heap::{ArenaId, AwaitingId, Heap, Owner, Slice};
use crate::policy::{MAX_WAITS, MISS_LOOK, OPTIONAL_TRANSFERS, Part};
use crate::tlsf::NodeId;
use crate::types::Backing;

pub struct Plan {
    pub step: Step,
    /// Whether the limit or the device stands in the way of growing.
    pub is_short: bool,
}

pub enum Step {
    /// Hand out the front of this range.
    Take(NodeId),
    /// Ask, without waiting, which other streams have finished with their idle memory.
    Poll,
    /// Give the asking part these whole pages of another part.
    TakePages(Slice),
    /// Make the asking stream wait, on the device, for the victim's, and give it these ranges.
    Steal { victim: ArenaId, slices: Vec<Slice> },
    /// The same for a dropped buffer that other streams still use.
    StealAwaiting(AwaitingId),
    /// Put all that the asking stream may use into its own lists, so that neighbours merge.
    Merge,
    /// Wait on the host for every stream that holds idle memory.
    Wait,
    /// Give these idle blocks back to the driver.
    Release(Vec<NodeId>),
    /// Hand out the front of a new block of this size.
    AddBlock(u64),
    /// Reserve at least this many addresses.
    AddAddresses(u64),
    /// Hand out these pages.
    Map(Mapping),
    /// It would take this much more from the driver than the pool holds.
    Fail { growth_bytes: u64 },
}

/// The memory of one buffer, in order. A view is needed unless it is all adjacent.
pub struct Mapping {
    /// Idle memory, which stays where it is.
    pub pieces: Vec<Slice>,
    /// The addresses that come next, if any. The idle pages of `moved` go there, and then new ones.
    pub hole: Option<Slice>,
    pub moved: Vec<Slice>,
    pub growth_bytes: u64,
    /// The largest of the new pages.
    pub page_bytes: u64,
    /// How many pages would be mapped at another address.
    pub moves: u64,
}

impl Mapping {
    /// Claims the pieces, each page that moves, and the hole, which it returns.
    pub fn claim(&self, heap: &mut Heap, pieces: &mut Vec<NodeId>, moved: &mut Vec<NodeId>) -> Option<NodeId> {
        pieces.extend(self.pieces.iter().map(|&slice| heap.claim_slice(slice)));
        self.moved.iter().for_each(|&slice| heap.claim_pages(slice, moved));
        self.hole.map(|hole| heap.claim_slice(hole))
    }
}

/// A request, and what has been tried for it.
pub struct Miss {
    pub owner: Owner,
    pub bytes: u64,
    pub was_short: bool,
    /// False once there were no addresses for a view.
    pub may_stitch: bool,
    /// False once blocks were released without need, or that would have waited for a stream.
    pub may_release_freely: bool,
    /// The last growth that the driver refused, until something is given back to it.
    refused_bytes: Option<u64>,
    /// What the device said that it had left then, if that is exact.
    available_bytes: Option<u64>,
    has_polled: bool,
    transfers: u32,
    waits: u32,
}

impl Miss {
    /// Also tells the growth policy, which decides whether a small buffer gets a page apart.
    pub fn begin(heap: &mut Heap, owner: Owner, bytes: u64) -> Self {
        heap.note_miss(bytes);
        let config = heap.config();
        let is_apart = config.backing == Backing::Pages && owner.part == Part::Common && bytes <= config.small_bytes;
        Self {
            owner: if is_apart { Owner { part: Part::Small, ..owner } } else { owner },
            bytes,
            was_short: false,
            may_stitch: true,
            may_release_freely: true,
            refused_bytes: None,
            available_bytes: None,
            has_polled: false,
            transfers: 0,
            waits: 0,
        }
    }

    /// Takes note of a plan that is being carried out, and tells the growth policy.
    pub fn note(&mut self, plan: &Plan, heap: &mut Heap) {
        self.was_short |= plan.is_short;
        let allocated = heap.usage().allocated_bytes + self.bytes;
        // A request that nothing could make room for says nothing about the job.
        if plan.is_short && allocated <= heap.config().ceiling_bytes {
            self.note_short(heap);
        }
        match &plan.step {
            Step::Poll => self.has_polled = true,
            Step::TakePages(_) | Step::Steal { .. } | Step::StealAwaiting(_) => self.transfers += 1,
            Step::Wait => {
                self.waits += 1;
                heap.note_wait(allocated);
            }
            Step::Release(blocks) => {
                heap.policy.note_release(allocated, blocks.len(), blocks.iter().map(|&id| heap.tlsf()[id].bytes).sum());
                self.may_release_freely = false;
                (self.refused_bytes, self.available_bytes) = (None, None);
            }
            Step::Map(mapping) => heap.note_mapping(self.bytes, mapping.moves, mapping.growth_bytes, plan.is_short),
            _ => {}
        }
    }

    /// Takes note of a lack of memory or addresses, after which small buffers lie among the rest.
    pub fn note_short(&mut self, heap: &mut Heap) {
        heap.note_short();
        if self.owner.part == Part::Small {
            self.owner.part = Part::Common;
        }
    }

    pub fn note_refusal(&mut self, growth_bytes: u64, available_bytes: Option<u64>) {
        (self.refused_bytes, self.available_bytes, self.was_short) = (Some(growth_bytes), available_bytes, true);
    }

    fn can_grow(&self, heap: &Heap, bytes: u64) -> bool {
        bytes <= heap.room_bytes() && self.refused_bytes.is_none_or(|refused| bytes < refused)
    }

    fn may_transfer_freely(&self) -> bool {
        self.transfers < OPTIONAL_TRANSFERS
    }

    fn may_wait(&self, heap: &Heap) -> bool {
        self.waits < MAX_WAITS && (heap.usage().releasing_bytes > 0 || heap.busy_arenas().next().is_some())
    }
}

/// The next step for `miss`. The heap's indexes must be fresh. `spare` is there for its capacity.
pub fn plan(heap: &Heap, miss: &Miss, spare: &mut Vec<Slice>) -> Plan {
    let (usage, config) = (heap.usage(), heap.config());
    if !miss.has_polled && heap.is_due_to_regroup() {
        return Plan { step: Step::Poll, is_short: false };
    }
    if let Some(id) = heap.find(miss.owner, miss.bytes, MISS_LOOK) {
        return Plan { step: Step::Take(id), is_short: false };
    }
    if usage.allocated_bytes + miss.bytes > config.ceiling_bytes {
        let growth_bytes = match config.backing {
            Backing::Blocks => miss.bytes.saturating_sub(heap.idle_block_bytes()),
            Backing::Pages => pages::least_growth_bytes(heap, miss.bytes),
        };
        return Plan { step: Step::Fail { growth_bytes }, is_short: true };
    }
    match config.backing {
        _ if !miss.has_polled && heap.is_worth_polling(miss.owner.arena) => Plan { step: Step::Poll, is_short: false },
        Backing::Blocks => blocks::plan(heap, miss),
        Backing::Pages => pages::plan(heap, miss, spare),
    }
}

/// One range that holds the whole request, from a busy stream.
fn steal_one(heap: &Heap, miss: &Miss) -> Option<Step> {
    let (tlsf, list) = (heap.tlsf(), heap.list_for(miss.owner, miss.bytes));
    let idle = heap.best_victim(miss.owner.arena).and_then(|victim| {
        // One that is finished costs no wait.
        let mut fitting = tlsf.smallest_first(victim.like(list), miss.bytes).take(MISS_LOOK);
        let finished = fitting.find(|&id| tlsf[id].bytes >= miss.bytes && heap.is_finished(id));
        let range = finished.or_else(|| tlsf.find(victim.like(list), miss.bytes, MISS_LOOK))?;
        let start = tlsf[range].offset;
        Some(Step::Steal { victim, slices: vec![Slice { range, start, end: start + miss.bytes }] })
    });
    idle.or_else(|| {
        let holds = |id: &NodeId| miss.owner.arena.like(tlsf[*id].list) == list && tlsf[*id].bytes >= miss.bytes;
        let found = heap.awaiting().take(MISS_LOOK).find(|(_, buffer)| buffer.ranges.iter().any(holds));
        found.map(|(id, _)| Step::StealAwaiting(id))
    })
}

/// Any range of the owner's part that holds the request, however much it pins.
fn take_any(heap: &Heap, miss: &Miss) -> Option<Step> {
    let own = [miss.bytes, 0, u64::MAX].map(|bytes| heap.list_for(miss.owner, bytes));
    let mut lists = own.into_iter().flat_map(|list| [list, ArenaId::SHARED.like(list)]);
    lists.find_map(|list| heap.tlsf().find(list, miss.bytes, usize::MAX)).map(Step::Take)
}
