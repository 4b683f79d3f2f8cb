//! Will it fit? The pool's own plans are read, on a copy of its idle memory.

use super::Pool;
use crate::plan::{Driver, Spare, forecast};
use crate::shortage::Outlook;
use crate::types::{Backing, Cause, Fit, MemoryKind};

impl Pool {
    /// Whether this handle can allocate buffers of all these sizes, in this order.
    ///
    /// It counts rounding, the device's caps, the limit, busy streams, idle memory and what is stranded,
    /// by making the decisions that [`alloc`](Self::alloc) would. It takes time in proportion to the idle
    /// memory, allocates nothing and waits for no stream. Where the device's reading is an estimate, so is
    /// the answer. It does not count on the [pressure callback](Self::on_pressure), and is unknown for a paused tag.
    ///
    /// ```
    /// # use highwater::{Cause, Fit, Pool};
    /// # let dev = highwater::sim::Sim::new(8 << 30).device().clone();
    /// let pool = Pool::builder(&dev).limit(1 << 30).build()?;
    /// let _weights = pool.alloc(512 << 20)?;
    /// assert_eq!(pool.will_fit(&[256 << 20, 256 << 20]), Fit::Yes);
    /// assert!(matches!(pool.will_fit(&[768 << 20]), Fit::No { cause: Cause::Limit, .. }));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    pub fn will_fit(&self, sizes: &[u64]) -> Fit {
        self.outlook(sizes, None).certain()
    }

    /// The same, if the driver had only `room_bytes` available.
    pub(crate) fn outlook(&self, sizes: &[u64], room_bytes: Option<u64>) -> Outlook {
        let device = self.device();
        if let Some(no) = device.above_size_cap(sizes) {
            return Outlook::new(no);
        }
        if !device.is_ours() || self.executor.is_paused() {
            return Outlook::new(Fit::Unknown);
        }
        let sizes = device.rounded_sizes(sizes);
        let total_bytes = sizes.iter().fold(0, |sum: u64, bytes| (sum + bytes).min(1 << 62));
        let mut supply = device.supply().within(room_bytes);
        let copy = self.executor.copy_idle(self.owner.arena);
        let (reading, allocations) = (&supply.reading, supply.driver_allocations);
        let (config, mut usage, mut figures) = (*copy.config(), *copy.usage(), self.executor.figures(0));
        let most_bytes = figures.limit_bytes.unwrap_or(u64::MAX).min(config.total_bytes);
        let is_known = reading.as_ref().is_some_and(|reading| reading.available_bytes.is_some());

        let needed_bytes = if total_bytes / 2 > most_bytes + config.unit_bytes {
            usage.allocated_bytes + total_bytes
        } else {
            let is_card = device.properties().kind == MemoryKind::Device;
            let driver = Driver {
                available_bytes: supply.available_bytes(),
                is_exact: is_card && is_known && reading.as_ref().is_some_and(|reading| !reading.is_estimate),
                allocations_left: device
                    .properties()
                    .max_allocations
                    .map_or(u64::MAX, |max| max.saturating_sub(allocations)),
                frees_at_once: config.backing == Backing::Blocks && device.frees_at_once(),
            };
            let forecast = forecast(copy, driver, &|| self.executor.spare(), self.owner, &sizes);
            if let Some(Spare { within_pool_bytes, other_pools_bytes }) = forecast.given_up {
                usage.reserved_bytes -= usage.released_bytes;
                figures.reserved_bytes =
                    figures.reserved_bytes.saturating_sub(within_pool_bytes).max(figures.allocated_bytes);
                supply.add_freed(within_pool_bytes + other_pools_bytes);
            }
            match forecast.needed_bytes {
                _ if forecast.refused_bytes > 0 => {
                    return Outlook::lacking(forecast.refused_bytes, Cause::TooManyAllocations);
                }
                Some(needed_bytes) => needed_bytes,
                None if is_known || !forecast.grows => return supply.consent(forecast.taken_bytes),
                None => return Outlook::new(Fit::Unknown),
            }
        };
        figures.growth_bytes = needed_bytes.saturating_sub(usage.reserved_bytes);
        let (cause, shortfall) = supply.diagnose(total_bytes, Some(&figures));
        let least = needed_bytes.saturating_sub(config.ceiling_bytes).max(config.granule_bytes);
        let device_lacks_bytes = supply.lacking_bytes(figures.growth_bytes).unwrap_or(0);
        supply.refusal(cause, shortfall.unwrap_or(least), device_lacks_bytes)
    }
}
