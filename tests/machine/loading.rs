//! Holding a placement to its word. The root crate's unit tests use this too.

use crate::{Allocator, Buffer, Error, Placement};

/// What a device is loaded from, and what it must hold besides.
pub type Source<'a> = (&'a dyn Allocator, &'a [u64]);

fn alloc(allocator: &dyn Allocator, sizes: &[u64]) -> Result<Vec<Buffer>, Error> {
    sizes.iter().map(|&bytes| allocator.alloc(bytes)).collect()
}

/// Loads all that has a place. After the layers of `probed`, it tries the next one there, and fails if that fits.
pub fn load(placement: &Placement, layers: &[Vec<u64>], sources: &[Source<'_>], probed: Option<usize>) {
    let besides = sources.iter().map(|(allocator, besides)| alloc(*allocator, besides));
    let mut held = besides.collect::<Result<Vec<_>, _>>().unwrap_or_else(|error| panic!("{placement}\n{error}"));
    for (index, (share, (allocator, _))) in placement.shares.iter().zip(sources).enumerate() {
        let loaded = alloc(*allocator, &layers[share.layers.clone()].concat());
        held.push(loaded.unwrap_or_else(|error| panic!("{placement}\n{error}")));
        if let Some(next) = layers.get(share.layers.end).filter(|_| probed == Some(index)) {
            return assert!(alloc(*allocator, next).is_err(), "{placement}\n{} has room for one more", share.device);
        }
    }
}
