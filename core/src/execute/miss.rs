//! Carrying out plans.

use std::sync::MutexGuard;

use super::pressure::Need;
use super::{Allocation, Executor};
use crate::heap::{Owner, PageRun, Place, Slice};
use crate::ledger::{Action, Holder, Refusal};
use crate::plan::{self, Mapping, Miss, Step};
use crate::policy::Part;
use crate::source::{Forgotten, Reach, Source};
use crate::sync::lock;
use crate::tlsf::NodeId;
use crate::types::{Backing, DriverErrorKind, Error, Result};

/// Kept for their capacity, so that a pool which has settled makes no call to the system's allocator.
#[derive(Default)]
pub(super) struct Scratch {
    slices: Vec<Slice>,
    /// The claimed memory that serves the miss, in order.
    pub pieces: Vec<NodeId>,
    /// How much of that is new.
    grown_bytes: u64,
    runs: Vec<PageRun>,
}

/// Why a miss was not served.
pub(crate) enum Failure {
    /// It would take this much more from the driver than the pool holds.
    Short {
        growth_bytes: u64,
    },
    /// The pool holds this much more than a new limit.
    AboveLimit {
        excess_bytes: u64,
    },
    TooMany,
    Failed(Error),
}

impl Failure {
    pub fn of(refusal: Refusal, growth_bytes: u64) -> Self {
        match refusal {
            Refusal::Full => Self::Short { growth_bytes },
            Refusal::TooMany => Self::TooMany,
            Refusal::Failed(error) => Self::Failed(error),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// A miss that is being served.
struct Serving<'a> {
    executor: &'a Executor,
    miss: Miss,
    /// Whether it was just found that a free would wait for no stream.
    frees_at_once: bool,
    /// Whether the last refusal was for the cap on the number of allocations.
    has_too_many: bool,
    has_trimmed: bool,
}

/// What became of one step.
enum Outcome {
    /// `Scratch::pieces` holds the memory.
    Served,
    Again,
    /// The driver refused to grow by this much.
    Refused(Refusal, u64),
    /// The rest are done with no lock held.
    Wait,
    Free(Forgotten),
    LacksAddresses,
}

impl Executor {
    #[cold]
    pub fn alloc_slowly(&self, owner: Owner, bytes: u64, holder: Holder) -> Result<Allocation> {
        let attempt = || self.serve(owner, bytes, |scratch| self.hand_out(scratch, owner, bytes, holder));
        self.insist(Need::Range(bytes), holder, attempt)
    }

    /// An allocation that the caller can do without: nothing outside the heap is given up for it, and no failure
    /// is counted.
    pub fn alloc_if_room(&self, owner: Owner, bytes: u64, holder: Holder) -> Result<Allocation, Failure> {
        let served = self.serve(owner, bytes, |scratch| self.hand_out(scratch, owner, bytes, holder));
        self.publish();
        served
    }

    /// Makes the claimed pieces a buffer's. `None` if they need a view, and there are no addresses for it.
    fn hand_out(
        &self,
        scratch: &mut Scratch,
        owner: Owner,
        bytes: u64,
        holder: Holder,
    ) -> Result<Option<Allocation>, Refusal> {
        let (source, Scratch { pieces, runs, .. }) = (&self.source, scratch);
        let place = match pieces[..] {
            [only] => Place::Range(only),
            _ => match source.with(|heap, _| heap.find_view(pieces, runs)) {
                Some(view) => Place::View(view),
                None => match source.add_view(runs, owner.arena)? {
                    Some(view) => Place::View(view),
                    None => return Ok(None),
                },
            },
        };
        Ok(Some(source.with(|heap, ledger| {
            let (span, is_finished) = match place {
                Place::Range(id) => heap.hand_out(id, owner.arena, holder),
                Place::View(view) => {
                    let handed = heap.hand_out_view(view, pieces, owner.arena, holder);
                    heap.announce_view(view, true, holder.stream, ledger);
                    handed
                }
            };
            ledger.allocate(bytes, holder);
            ledger.announce(Action::Allocate, heap.extent_of(place), holder);
            Allocation { place, span, is_finished }
        })))
    }

    /// Finds memory for `bytes`, and passes it, claimed, to `accept`. If that gives nothing, or the driver
    /// is full, the memory is released and other memory is looked for.
    pub(super) fn serve<T>(
        &self,
        owner: Owner,
        bytes: u64,
        mut accept: impl FnMut(&mut Scratch) -> Result<Option<T>, Refusal>,
    ) -> Result<T, Failure> {
        let mut serving = Serving {
            executor: self,
            miss: self.source.with(|heap, _| Miss::begin(heap, owner, bytes)),
            frees_at_once: false,
            has_too_many: false,
            has_trimmed: false,
        };
        let served = serving.run(&mut accept);
        if serving.miss.was_short {
            self.source.with(|_, ledger| ledger.counts.retries += 1);
        }
        served
    }

    pub fn explain(&self, failure: Failure, holder: Holder) -> Error {
        match failure {
            Failure::Short { growth_bytes } | Failure::AboveLimit { excess_bytes: growth_bytes } => {
                self.device().out_of_memory(holder, Some(self.figures(growth_bytes)))
            }
            Failure::TooMany => self.device().too_many_allocations(),
            Failure::Failed(error) => error,
        }
    }
}

impl<'a> Serving<'a> {
    fn run<T>(&mut self, accept: &mut impl FnMut(&mut Scratch) -> Result<Option<T>, Refusal>) -> Result<T, Failure> {
        let (executor, source, asker) = (self.executor, &self.executor.source, self.miss.owner.arena);
        let mut scratch = lock(&executor.budget.miss);
        loop {
            executor.check_running()?;
            executor.take_share();
            match self.step(&mut scratch)? {
                Outcome::Again => {}
                Outcome::Served => match accept(&mut scratch) {
                    Ok(Some(served)) => return Ok(served),
                    Err(Refusal::Failed(error)) => {
                        source.release_claimed(&scratch.pieces);
                        source.device.keep_error(source.release_pages(scratch.grown_bytes).map(drop));
                        return Err(error.into());
                    }
                    _ => {
                        source.release_claimed(&scratch.pieces);
                        source.advance_own(asker);
                        self.miss.may_stitch = false;
                    }
                },
                Outcome::Refused(Refusal::Failed(error), _) => self.fall_back(error)?,
                Outcome::Refused(refusal, growth_bytes) => {
                    self.has_too_many = matches!(refusal, Refusal::TooMany);
                    self.miss.note_refusal(growth_bytes, source.available_bytes().filter(|_| !self.has_too_many));
                }
                Outcome::Wait => {
                    scratch = self.unlocked(scratch, || source.wait())?;
                    source.poll(asker, Reach::All);
                }
                Outcome::Free(blocks) => scratch = self.unlocked(scratch, || source.free_blocks(blocks))?,
                Outcome::LacksAddresses if self.miss.owner.part == Part::Small => {
                    source.with(|heap, _| self.miss.note_short(heap));
                }
                Outcome::LacksAddresses if self.has_trimmed => {
                    return Err(Failure::Short { growth_bytes: self.miss.bytes });
                }
                Outcome::LacksAddresses => {
                    self.has_trimmed = true;
                    scratch = self.unlocked(scratch, || executor.release_idle(asker, true))?;
                }
            }
        }
    }

    fn unlocked(
        &self,
        guard: MutexGuard<'a, Scratch>,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<MutexGuard<'a, Scratch>> {
        drop(guard);
        work().map(|()| lock(&self.executor.budget.miss))
    }

    /// Turns to blocks, if that is allowed and `error` shows that pages were never to be had.
    fn fall_back(&self, error: Error) -> Result<()> {
        let source = &self.executor.source;
        let is_unsupported =
            matches!(&error, Error::Driver { error, .. } if error.kind == DriverErrorKind::Unsupported);
        let is_paged = source.with(|heap, _| heap.config().backing == Backing::Pages);
        let blocks =
            self.executor.budget.fallback.filter(|_| is_unsupported && is_paged && source.release_addresses().is_ok());
        if blocks.is_some_and(|blocks| source.with(|heap, _| heap.reconfigure(blocks))) { Ok(()) } else { Err(error) }
    }

    /// Plans one step, and carries it out. What it needs is claimed under the lock under which it is planned.
    fn step(&mut self, scratch: &mut Scratch) -> Result<Outcome, Failure> {
        let (source, miss) = (&self.executor.source, &mut self.miss);
        let mut guard = source.heap.lock();
        let (heap, ledger) = source.heap.open(&mut guard);
        heap.refresh();
        let plan = plan::plan(heap, miss, &mut scratch.slices);
        if matches!(plan.step, Step::Release(_)) && !plan.is_short && !std::mem::take(&mut self.frees_at_once) {
            drop(guard);
            self.frees_at_once = source.device.frees_at_once();
            miss.may_release_freely = self.frees_at_once;
            return Ok(Outcome::Again);
        }
        miss.note(&plan, heap);
        let Miss { owner, bytes, .. } = *miss;
        scratch.pieces.clear();
        match plan.step {
            Step::Take(id) => {
                scratch.pieces.push(heap.claim_front(id, bytes));
                return Ok(Outcome::Served);
            }
            Step::Poll => {
                drop(guard);
                source.poll(owner.arena, Reach::Some);
            }
            Step::TakePages(slice) => heap.take_pages(slice, owner),
            Step::Steal { victim, slices } => {
                let claimed: Vec<_> = slices.into_iter().map(|slice| heap.claim_slice(slice)).collect();
                let epoch = claimed.iter().map(|&id| heap.tlsf()[id].mark).max().unwrap_or(0);
                drop(guard);
                source.order_after(owner.arena, victim, epoch).inspect_err(|_| source.release_claimed(&claimed))?;
                source.with(|heap, _| heap.give(&claimed, owner.arena));
            }
            Step::StealAwaiting(id) => {
                let buffer = heap.awaiting_buffer(id).cloned();
                drop(guard);
                for (user, epoch) in buffer.iter().flat_map(|buffer| buffer.users()) {
                    source.order_after(owner.arena, user, epoch)?;
                }
                source.with(|heap, ledger| heap.settle(id, Some(owner.arena), Some(ledger)));
            }
            Step::Merge => heap.merge(owner),
            Step::Wait => return Ok(Outcome::Wait),
            Step::Release(blocks) => return Ok(Outcome::Free(Source::forget_blocks(heap, ledger, blocks))),
            Step::AddBlock(size) => {
                drop(guard);
                let added = source.add_block(size, owner, bytes).map(|id| scratch.pieces.push(id));
                return Ok(added.map_or_else(|refusal| Outcome::Refused(refusal, size), |()| Outcome::Served));
            }
            Step::AddAddresses(least) => {
                drop(guard);
                let added = source.add_addresses(owner.part, least).or_else(|_| {
                    source.release_views().and(source.release_addresses())?;
                    source.add_addresses(owner.part, least)
                });
                return Ok(match added {
                    Ok(()) => Outcome::Again,
                    Err(Refusal::Full) => Outcome::LacksAddresses,
                    Err(refusal) => Outcome::Refused(refusal, least),
                });
            }
            Step::Map(mapping) => {
                let mut moved = Vec::new();
                let hole = mapping.claim(heap, &mut scratch.pieces, &mut moved);
                // Pages move where they could be aliased only for want of addresses.
                if moved.iter().any(|&id| heap.is_in_a_view(id)) {
                    scratch.pieces.iter().chain(&moved).chain(&hole).for_each(|&id| heap.release(id));
                    return Ok(Outcome::LacksAddresses);
                }
                drop(guard);
                return Ok(self.map(mapping, hole, &moved, scratch));
            }
            Step::Fail { .. } if self.has_too_many => return Err(Failure::TooMany),
            Step::Fail { growth_bytes } => return Err(Failure::Short { growth_bytes }),
        }
        Ok(Outcome::Again)
    }

    fn map(&self, mapping: Mapping, hole: Option<NodeId>, moved: &[NodeId], scratch: &mut Scratch) -> Outcome {
        let (source, owner, bytes) = (&self.executor.source, self.miss.owner, self.miss.bytes);
        (scratch.slices, scratch.grown_bytes) = (mapping.pieces, mapping.growth_bytes);
        match hole
            .map(|hole| source.fill_hole(hole, moved, mapping.growth_bytes, mapping.page_bytes, owner))
            .transpose()
        {
            Ok(filled) => {
                scratch.pieces.extend(filled);
                source.with(|heap, _| heap.fit_pieces(&mut scratch.pieces, owner, bytes));
                Outcome::Served
            }
            Err(refusal) => {
                source.release_claimed(&scratch.pieces);
                Outcome::Refused(refusal, mapping.growth_bytes)
            }
        }
    }
}
