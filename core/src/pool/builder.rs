//! Choosing a pool's limit and backing.

use super::layout::{Layout, Shape};
use super::refill::Tools;
use super::shared::Shared;
use super::{Backing, Part, Pool};
use crate::ledger::TagId;
use crate::{Device, Error, Result};

const MIB: u64 = 1 << 20;

/// Stands in for the total of a device that states none.
const NO_CEILING: u64 = 1 << 60;

/// The settings of a [`Pool`], from [`Pool::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct PoolBuilder {
    device: Device,
    limit: Option<Limit>,
    backing: Option<Backing>,
    unit_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug)]
enum Limit {
    Bytes(u64),
    Fraction(f64),
}

impl PoolBuilder {
    pub(super) fn new(device: &Device) -> Self {
        Self { device: device.clone(), limit: None, backing: None, unit_bytes: None }
    }

    /// The most that the pool may hold from the driver, pinned host memory apart. With pages it is
    /// rounded down to a whole number of them.
    pub fn limit(mut self, bytes: u64) -> Self {
        self.limit = Some(Limit::Bytes(bytes));
        self
    }

    /// A [`limit`](Self::limit) as a share of the device's total memory, above 0 and up to 1.
    pub fn limit_fraction(mut self, fraction: f64) -> Self {
        self.limit = Some(Limit::Fraction(fraction));
        self
    }

    /// Picks the backing. The default is pages wherever the driver can map them, unless the limit
    /// is under 16 of its smallest pages.
    pub fn backing(mut self, backing: Backing) -> Self {
        self.backing = Some(backing);
        self
    }

    /// Sets the page size, or the size of the blocks that buffers of up to half of it share. It is
    /// rounded up to what the driver can do.
    ///
    /// By default a block is 20 MiB, less under a small limit. A page is the power of two below a
    /// 3,072nd of the limit or a 2,048th of the device, from the driver's smallest up to 32 MiB: mapping costs the same at
    /// any size, so large pages are fast, and small ones strand less.
    pub fn unit_bytes(mut self, bytes: u64) -> Self {
        self.unit_bytes = Some(bytes);
        self
    }

    /// Makes the pool, which takes no memory until it is asked for some.
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] for a fraction or a unit out of range, and [`Error::Unsupported`]
    /// for pages that the driver cannot map, or a fraction of an unknown total.
    pub fn build(self) -> Result<Pool> {
        let shape = self.shape()?;
        let pool = Shared::new(&self.device, Layout::new(shape), Tools::default());
        Ok(Pool::new(&pool, &self.device.default_stream(), Part::Common, TagId::NONE))
    }

    fn shape(&self) -> Result<Shape> {
        let device = &self.device;
        let pages = device.api()?.pages();
        let total = device.total_global_memory();
        let limit = match self.limit {
            None => None,
            Some(Limit::Bytes(bytes)) => Some(bytes),
            Some(Limit::Fraction(fraction)) if fraction > 0.0 && fraction <= 1.0 => {
                let total = total.ok_or_else(|| {
                    device.unsupported("a limit as a fraction, since its total is unknown: give it in bytes")
                })?;
                Some((total as f64 * fraction) as u64)
            }
            Some(Limit::Fraction(fraction)) => {
                return Err(Error::invalid(format!(
                    "a limit of {fraction} is no fraction of the device: give one above 0 and up to 1"
                )));
            }
        };
        if let Some(bytes) = self.unit_bytes.filter(|bytes| !(1..=device.size_cap()).contains(bytes)) {
            return Err(Error::invalid(format!(
                "a unit of {bytes} bytes cannot be allocated: give one from 1 to {}",
                device.size_cap()
            )));
        }
        let ceiling = limit.into_iter().chain(total).fold(NO_CEILING, u64::min);

        let granule = pages.map(|pages| pages.granularity_bytes());
        let alignment = device.properties().alignment_bytes;
        let granule = match (self.backing, granule) {
            (Some(Backing::Pages), None) => return Err(device.unsupported("page mapping: use blocks")),
            (Some(Backing::Pages), Some(granule)) => Some(granule.map_err(|error| device.error(error))?),
            (None, Some(Ok(granule))) if ceiling / 16 >= granule && ceiling < NO_CEILING => Some(granule),
            _ => None,
        };
        Ok(match granule {
            Some(granule) => {
                let page = self
                    .unit_bytes
                    .unwrap_or_else(|| page_bytes(ceiling, limit.is_some()))
                    .next_multiple_of(granule.max(alignment));
                let whole_pages = |bytes: u64| bytes - bytes % page;
                Shape {
                    backing: Backing::Pages,
                    unit_bytes: page,
                    small_bytes: 0,
                    limit_bytes: limit.map(whole_pages),
                    ceiling_bytes: whole_pages(ceiling),
                }
            }
            None => {
                let unit_bytes = self.unit_bytes.unwrap_or_else(|| block_bytes(ceiling)).next_multiple_of(alignment);
                let small_bytes = power_of_two_below(unit_bytes / 2).clamp(alignment, MIB.max(alignment));
                Shape { backing: Backing::Blocks, unit_bytes, small_bytes, limit_bytes: limit, ceiling_bytes: ceiling }
            }
        })
    }
}

fn power_of_two_below(bytes: u64) -> u64 {
    1 << bytes.max(1).ilog2()
}

fn page_bytes(ceiling: u64, is_limited: bool) -> u64 {
    // A limit is set to be reached, and then each live buffer's edges strand part of a page.
    let least_pages = if is_limited { 3072 } else { 2048 };
    // Only a simulated device is large enough for the second term, which bounds the number of pages.
    power_of_two_below((ceiling / least_pages).min(32 * MIB).max(ceiling >> 16))
}

fn block_bytes(ceiling: u64) -> u64 {
    if ceiling / 64 >= 20 * MIB { 20 * MIB } else { power_of_two_below(ceiling / 64) }
}
