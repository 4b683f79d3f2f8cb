//! Common cards, and how much of each a program can have.

use crate::recording::Kind;

/// What a CUDA context took of an H200. Libraries such as cuBLAS and NCCL take more.
pub(crate) const CONTEXT_BYTES: u64 = 524 << 20;

/// A model of card.
///
/// ```
/// let card = highwater::explain::Card::named("RTX 4090").unwrap();
/// assert_eq!((card.id, card.usable_bytes() >> 30), ("rtx4090", 22));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Card {
    /// Its name in `--device sim:NAME`.
    pub id: &'static str,
    /// Its name for a person.
    pub name: &'static str,
    /// The total that its driver reports under Linux, which differs a little between releases. This is the lowest.
    pub total_bytes: u64,
}

const fn card(id: &'static str, name: &'static str, total_gib: f64) -> Card {
    Card { id, name, total_bytes: ((total_gib * 1024.0) as u64) << 20 }
}

impl Card {
    /// The cards that are known, smallest first.
    pub const ALL: &[Self] = &[
        card("rtx3060", "RTX 3060", 11.74),
        card("t4", "T4", 14.56),
        card("l4", "L4", 22.03),
        card("rtx4090", "RTX 4090", 23.51),
        card("rtx3090", "RTX 3090", 23.68),
        card("rtx5090", "RTX 5090", 31.37),
        card("v100-32", "V100 32GB", 31.74),
        card("a100-40", "A100 40GB", 39.49),
        card("l40s", "L40S", 44.39),
        card("a6000", "RTX A6000", 47.43),
        card("a100-80", "A100 80GB", 79.15),
        card("h100", "H100", 79.17),
        card("h200", "H200", 139.7),
        card("mi300x", "MI300X", 191.69),
    ];

    /// The card with this id or name. Case, spaces and hyphens do not matter.
    pub fn named(name: &str) -> Option<Self> {
        let plain = |name: &str| name.to_lowercase().replace([' ', '-', '_'], "");
        Self::ALL.iter().copied().find(|card| [card.id, card.name].map(plain).contains(&plain(name)))
    }

    /// Whether a recording of this kind of device says anything about it.
    pub(crate) fn is_for(self, kind: Kind) -> bool {
        let is_amd = self.name.starts_with("MI") || self.name.starts_with("RX");
        if is_amd { kind == Kind::Amd } else { matches!(kind, Kind::Card | Kind::Nvidia) }
    }

    /// Its total, less half a gigabyte for the driver's context.
    pub fn usable_bytes(self) -> u64 {
        self.total_bytes - CONTEXT_BYTES
    }
}
