//! The buffers behind PyTorch's live tensors.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Mutex;

use highwater::{Buffer, Result, Stream, cuda};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::pools;
use crate::lock;

/// By address, which CUDA keeps apart between devices. Never locked across a driver call.
static LIVE: Mutex<FxHashMap<u64, Live>> = Mutex::new(HashMap::with_hasher(FxBuildHasher));

struct Live {
    buffer: Buffer,
    /// Other devices' streams that use the buffer. Its pool cannot watch them.
    peers: Vec<Stream>,
}

/// An empty tensor has the address 0, as on PyTorch's own allocator. `stream` is never destroyed.
#[inline]
pub unsafe fn alloc(bytes: u64, ordinal: c_int, stream: usize) -> Result<u64> {
    if bytes == 0 {
        return Ok(0);
    }
    // SAFETY: the caller's promise.
    let buffer = unsafe { pools::handle(ordinal, stream) }?.alloc(bytes)?;
    let address = cuda::device_ptr(&buffer)?;
    lock(&LIVE).insert(address, Live { buffer, peers: Vec::new() });
    Ok(address)
}

#[inline]
pub fn free(address: u64) {
    let live = lock(&LIVE).remove(&address);
    if let Some(Live { buffer, peers }) = live
        && peers.iter().any(|stream| stream.sync().is_err())
    {
        // Work may still use it.
        std::mem::forget(buffer);
    }
}

/// Ignores memory that is not ours, such as a tensor's from DLPack. `stream` is never destroyed.
pub unsafe fn record_stream(address: u64, stream: usize) -> Result<()> {
    let Some(device) = lock(&LIVE).get(&address).map(|live| live.buffer.device().clone()) else { return Ok(()) };
    // SAFETY: the caller's promise.
    let stream = unsafe { pools::stream(&device, stream) }?;
    match lock(&LIVE).get_mut(&address) {
        Some(live) if *stream.device() == device => live.buffer.record_stream(&stream)?,
        Some(live) if !live.peers.contains(&stream) => live.peers.push(stream),
        _ => {}
    }
    Ok(())
}
