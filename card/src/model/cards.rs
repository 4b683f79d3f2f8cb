//! The cards, their configuration, and how much of each is taken.

use std::env;
use std::sync::LazyLock;

use super::{Handle, MIB, misuse};
use crate::status::{INVALID_DEVICE, OUT_OF_MEMORY, Outcome, UNKNOWN, require};
use crate::tally::{Held, Ledger, Spec};

pub const MAX_CARDS: usize = 64;
/// A virtual card grants any request up to this.
const MOST_VIRTUAL_BYTES: u64 = 1 << 52;

/// It is `None` for the test double.
pub static SPEC: LazyLock<Option<Spec>> = LazyLock::new(|| Spec::decode(&env::var(Spec::VARIABLE).ok()?));

/// What may be odd about a test double's card. `test-doubles/README.md` describes each.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Quirk {
    Integrated,
    Mig,
    Denied,
    Lost,
    Cloned,
    Inflated,
    Unpaged,
    Unlinked,
    Full,
    Disguised,
    Understated,
    Unreservable,
    Lazy,
    NoRdmaCreate,
    NoRdmaAccess,
    Unsized,
    NoMps,
    Unshared,
    NoContextEvent,
}

/// In the order of [`Quirk`].
const QUIRKS: &str = "integrated mig denied lost cloned inflated unpaged unlinked full disguised understated \
    unreservable lazy no-rdma-create no-rdma-access unsized no-mps unshared no-context-event";

/// A card is known by its *slot*, which is its place in the configuration, and not by its ordinal among the visible ones.
#[derive(Default)]
pub struct Card {
    pub slot: usize,
    pub ordinal: i32,
    quirks: u32,
    pub total_bytes: u64,
    /// What this process holds, and what others do.
    held: Held,
    pub others_bytes: u64,
    /// The most that its requests have held.
    pub peak_bytes: u64,
    /// On this process, as a client of MPS.
    pub limit_bytes: Option<u64>,
    /// A bit for each slot that may reach its allocations.
    pub peers: u64,
    pub(super) default_stream: Option<Handle>,
    /// Whether the last request was refused, so that this one is the caller's second try.
    pub(super) has_refused: bool,
}

impl Card {
    pub fn has(&self, quirk: Quirk) -> bool {
        self.quirks >> quirk as u32 & 1 == 1
    }

    pub fn own_bytes(&self) -> u64 {
        self.held[0]
    }

    pub fn has_nccl(&self) -> bool {
        self.held[Purpose::Nccl as usize] > 0
    }

    pub fn used_bytes(&self) -> u64 {
        self.own_bytes() + self.others_bytes
    }

    /// What this process can still allocate.
    pub fn room(&self) -> u64 {
        let allowed = self.limit_bytes.map_or(u64::MAX, |limit| limit.saturating_sub(self.own_bytes()));
        self.total_bytes.saturating_sub(self.used_bytes()).min(allowed)
    }

    /// What the driver says that it can.
    pub fn free_bytes(&self) -> u64 {
        if self.has(Quirk::Inflated) {
            2 * self.total_bytes
        } else {
            self.room() >> u8::from(self.has(Quirk::Understated))
        }
    }

    /// Whether it shows as a slice of a larger card.
    pub fn is_slice(&self) -> bool {
        self.has(Quirk::Mig) && !self.has(Quirk::Disguised)
    }

    pub fn uuid(&self, is_of_whole_card: bool) -> [u8; 16] {
        let mut uuid = std::array::from_fn(|index| 0xd0 + index as u8);
        uuid[15] = (self.slot as u8).wrapping_sub(self.has(Quirk::Cloned).into());
        if self.is_slice() && !is_of_whole_card {
            uuid[0] = 0x51;
        }
        uuid
    }

    pub fn bus(&self) -> u8 {
        0xda_u8.wrapping_add(self.slot as u8)
    }

    pub fn address(&self) -> String {
        format!("0000:{:02x}:00.0", self.bus())
    }

    pub fn is_linked_to(&self, other: &Self) -> bool {
        self.slot != other.slot && [self, other].iter().all(|card| !card.has(Quirk::Unlinked) && !card.has(Quirk::Mig))
    }

    /// `text` is like `512` or `512:mig:denied`.
    fn parse(text: &str) -> Self {
        let mut words = text.split(':');
        let mib = words.next().and_then(|mib| mib.parse::<u64>().ok()).filter(|&mib| mib >= 16);
        let total_bytes = MIB * mib.unwrap_or_else(|| misuse("a card needs a size of at least 16, in MiB"));
        let bit = |word| {
            let place = QUIRKS.split(' ').position(|quirk| quirk == word);
            1 << place.unwrap_or_else(|| misuse(format_args!("a card cannot be {word:?}")))
        };
        let card = Self { total_bytes, quirks: words.map(bit).fold(0, |all, bit| all | bit), ..Self::default() };
        Self { others_bytes: if card.has(Quirk::Full) { total_bytes - 8 * MIB } else { 0 }, ..card }
    }
}

/// What a card's memory is taken for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    Request,
    Context,
    Nccl,
}

#[derive(Default)]
pub struct Machine {
    pub cards: Vec<Card>,
    /// The slots, by ordinal.
    pub visible: Vec<usize>,
    is_configured: bool,
    ledger: Option<Ledger>,
    /// Whether highwater's Python package looks after PyTorch in this process. That keeps the values which matter, and
    /// PyTorch answers a refusal by giving back its cache and asking again.
    pub is_attended: bool,
}

impl Machine {
    /// Reads the cards from the variable `name`, and picks those that the variable `visible` lists. Returns false if that
    /// has been done before.
    pub fn configure(&mut self, name: &str, otherwise: &str, visible: &str) -> bool {
        if std::mem::replace(&mut self.is_configured, true) {
            return false;
        }
        self.cards = match &*SPEC {
            Some(spec) => (0..spec.count).map(|_| Card { total_bytes: spec.total_bytes, ..Card::default() }).collect(),
            None => env::var(name).as_deref().unwrap_or(otherwise).split_terminator(',').map(Card::parse).collect(),
        };
        let count = self.cards.len();
        if count > MAX_CARDS {
            misuse(format_args!("there can be at most {MAX_CARDS} cards"));
        }
        // As in the real drivers, an entry that names no card ends the list.
        let pick = |list: String| {
            list.split(',')
                .map_while(|slot| slot.trim().parse().ok().filter(|&slot| slot < count))
                .take(count)
                .collect()
        };
        self.visible = env::var(visible).map_or_else(|_| (0..count).collect(), pick);
        self.cards.iter_mut().enumerate().for_each(|(slot, card)| card.slot = slot);
        (0..).zip(&self.visible).for_each(|(ordinal, &slot)| self.cards[slot].ordinal = ordinal);
        true
    }

    /// A virtual card's. A child that was forked before the driver started gets its own.
    fn ledger(&mut self) -> Option<&mut Ledger> {
        let folder = &SPEC.as_ref()?.folder;
        self.ledger.take_if(|ledger| ledger.pid != std::process::id());
        Some(self.ledger.get_or_insert_with(|| {
            let ledger = Ledger::open(folder).unwrap_or_else(|why| misuse(format_args!("its folder is lost: {why}")));
            crate::ending::remove_on_success(&ledger.own_path);
            ledger
        }))
    }

    /// Makes this one of the [`unfinished`](crate::Tally::unfinished), until it ends well.
    pub fn follow(&mut self) {
        self.ledger().into_iter().for_each(|ledger| ledger.publish(0, Held::default(), Held::default()));
    }

    pub fn find(&self, ordinal: i32) -> Outcome<usize> {
        let slot = *self.visible.get(ordinal as usize).ok_or(INVALID_DEVICE)?;
        require(!self.cards[slot].has(Quirk::Lost), UNKNOWN).map(|()| slot)
    }

    /// Adds a line to a virtual card's log, unless it has that already.
    pub fn log(&mut self, line: impl FnOnce() -> String) {
        if let Some(ledger) = self.ledger() {
            ledger.log_once(line());
        }
    }

    /// The card, with what the job's other processes now hold of it.
    pub fn fresh(&mut self, slot: usize) -> &Card {
        self.read_others(slot);
        &self.cards[slot]
    }

    fn read_others(&mut self, slot: usize) -> Held {
        let Some(others) = self.ledger().map(|ledger| ledger.others(slot)) else { return Held::default() };
        self.cards[slot].others_bytes = others[0];
        others
    }

    /// A virtual card refuses only so that PyTorch will give back its cache. It grants the second try, whether or not there
    /// is room, so that the job runs on and its whole need is known.
    pub fn take(&mut self, slot: usize, bytes: u64, purpose: Purpose) -> Outcome {
        let others = self.read_others(slot);
        let card = &mut self.cards[slot];
        if bytes > card.room() {
            require(SPEC.is_some() && bytes < MOST_VIRTUAL_BYTES, OUT_OF_MEMORY)?;
            if self.is_attended && purpose == Purpose::Request && !std::mem::replace(&mut card.has_refused, true) {
                self.log(|| format!("short {slot}"));
                return Err(OUT_OF_MEMORY);
            }
        }
        self.change(slot, purpose, others, |held| held + bytes);
        Ok(())
    }

    pub fn give_back(&mut self, slot: usize, bytes: u64, purpose: Purpose) {
        self.change(slot, purpose, Held::default(), |held| held - bytes);
    }

    fn change(&mut self, slot: usize, purpose: Purpose, others: Held, change: impl Fn(u64) -> u64) {
        let held = &mut self.cards[slot].held;
        held[0] = change(held[0]);
        if purpose != Purpose::Request {
            held[purpose as usize] = change(held[purpose as usize]);
        }
        let (held, peak) = (*held, &mut self.cards[slot].peak_bytes);
        *peak = (held[0] - held[1..].iter().sum::<u64>()).max(*peak);
        self.ledger().into_iter().for_each(|ledger| ledger.publish(slot, held, others));
    }
}
