//! The CPU has no driver, so this is the standard library.

use std::hint::black_box;

use anyhow::Result;

use super::{Calls, Opened};
use crate::bench::{ALLOC_BYTES, Side};

struct Cpu {
    buffer: Vec<u8>,
    pinned: Vec<u8>,
}

pub fn open(len: usize) -> Opened {
    let query = if cfg!(target_os = "linux") { "reading /proc/meminfo, without the cgroup" } else { "none" };
    let calls =
        Calls { query, alloc: "calloc, free", write: "memcpy", read: "memcpy", upload: "memcpy", download: "memcpy" };
    (Box::new(Cpu { buffer: vec![0; len], pinned: vec![0; len] }), calls)
}

impl Side for Cpu {
    fn query(&mut self) -> Result<()> {
        #[cfg(target_os = "linux")]
        black_box(std::io::Read::read(&mut std::fs::File::open("/proc/meminfo")?, &mut [0; 4096])?);
        Ok(())
    }

    fn alloc(&mut self) -> Result<()> {
        black_box(vec![0_u8; ALLOC_BYTES]);
        Ok(())
    }

    fn write(&mut self, data: &[u8]) -> Result<()> {
        self.buffer.copy_from_slice(data);
        Ok(())
    }

    fn read(&mut self, data: &mut [u8]) -> Result<()> {
        data.copy_from_slice(&self.buffer);
        Ok(())
    }

    fn pinned(&mut self) -> Result<&mut [u8]> {
        Ok(&mut self.pinned)
    }

    fn upload(&mut self) -> Result<()> {
        self.buffer.copy_from_slice(&self.pinned);
        Ok(())
    }

    fn download(&mut self) -> Result<()> {
        self.pinned.copy_from_slice(&self.buffer);
        Ok(())
    }
}
