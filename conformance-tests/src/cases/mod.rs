//! The cases, a file for each subject.

mod arrays;
mod attributes;
mod copies;
mod growable;
mod lifetimes;
mod limits;
mod paged;
mod parts;
mod patterns;
mod pause;
mod pinned;
mod pool;
mod pressure;
mod reuse;
mod streams;
mod usage;

pub use copies::copy_to;
pub use limits::exhaustible;
pub use usage::exact_figure;

use crate::case::Case;

/// Every case that takes one device.
pub fn all() -> Vec<Case> {
    let subjects = [
        attributes::all,
        arrays::all,
        usage::all,
        copies::all,
        limits::all,
        streams::all,
        lifetimes::all,
        pool::all,
        reuse::all,
        pinned::all,
        patterns::all,
        growable::all,
        paged::all,
        pause::all,
        pressure::all,
        parts::all,
    ];
    subjects.into_iter().flat_map(|subject| subject()).collect()
}
