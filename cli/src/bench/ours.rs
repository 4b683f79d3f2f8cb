//! The operations through highwater's public API.

use std::hint::black_box;

use anyhow::{Context, Result};
use highwater::{Buffer, Device, HostBuffer, Pool, Stream};

use super::{ALLOC_BYTES, Side};

pub struct Ours {
    device: Device,
    stream: Stream,
    pool: Pool,
    buffer: Buffer,
    /// A transfer owns it while it runs.
    pinned: Option<HostBuffer>,
    knows_available: bool,
}

const LOST: &str = "a failed transfer kept the pinned buffer";

impl Ours {
    pub fn open(device: &Device, bytes: u64) -> Result<Self> {
        let pool = Pool::builder(device).build()?;
        Ok(Self {
            device: device.clone(),
            stream: device.default_stream(),
            buffer: device.alloc(bytes)?,
            pinned: Some(pool.alloc_pinned(bytes.try_into()?)?),
            pool,
            knows_available: device.available_global_memory().is_some(),
        })
    }

    pub fn query_name(&self) -> &'static str {
        if self.knows_available { "query_available" } else { "query_total" }
    }
}

impl Side for Ours {
    fn query(&mut self) -> Result<()> {
        let device = &self.device;
        let bytes = if self.knows_available { device.available_global_memory() } else { device.total_global_memory() };
        black_box(bytes).context("the driver gave no figure").map(drop)
    }

    fn alloc(&mut self) -> Result<()> {
        black_box(self.device.alloc(ALLOC_BYTES as u64)?);
        Ok(())
    }

    fn alloc_pooled(&mut self) -> Result<()> {
        black_box(self.pool.alloc(ALLOC_BYTES as u64)?);
        Ok(())
    }

    fn write(&mut self, data: &[u8]) -> Result<()> {
        Ok(self.buffer.write(0, data)?)
    }

    fn read(&mut self, data: &mut [u8]) -> Result<()> {
        Ok(self.buffer.read(0, data)?)
    }

    fn pinned(&mut self) -> Result<&mut [u8]> {
        self.pinned.as_deref_mut().context(LOST)
    }

    fn upload(&mut self) -> Result<()> {
        self.pinned = Some(self.stream.upload(self.pinned.take().context(LOST)?, &mut self.buffer, 0)?.wait()?);
        Ok(())
    }

    fn download(&mut self) -> Result<()> {
        self.pinned = Some(self.stream.download(&self.buffer, 0, self.pinned.take().context(LOST)?)?.wait()?);
        Ok(())
    }
}
