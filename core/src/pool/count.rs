//! How many fit?

use super::Pool;
use crate::types::{Error, Fit, Result};

/// The most buffers that one answer may take into account.
const MAX_BUFFERS: u64 = 1 << 20;

impl Pool {
    /// The largest number of units, each of them buffers of the sizes in `unit`, that this handle can allocate after
    /// buffers of the sizes in `fixed`, with `headroom_bytes` still to be had.
    ///
    /// It is the largest count for which [`will_fit`](Self::will_fit) says yes, so a CUDA context that is still to come
    /// counts at its largest. It gives `Some(0)` too if even the fixed buffers do not fit, and `None` if the device has no
    /// reading to tell by. For a [growable](Self::growable) buffer, give its size in whole [pages](Self::page_bytes), or
    /// in multiples of 2 MiB if there are none.
    ///
    /// ```
    /// # let dev = highwater::sim::Sim::new(80 << 30).device().clone();
    /// let pool = highwater::Pool::builder(&dev).limit(20 << 30).build()?;
    /// let (weights, keys, values) = (14 << 30, 256 << 20, 256 << 20);
    /// assert_eq!(pool.how_many_fit(&[weights], &[keys, values], 0)?, Some(12));
    /// assert_eq!(pool.how_many_fit(&[weights], &[keys, values], 1 << 30)?, Some(10));
    /// # Ok::<(), highwater::Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// [`Error::InvalidArgument`] if a unit takes no memory, or so little that over 1,048,576 buffers fit.
    pub fn how_many_fit(&self, fixed: &[u64], unit: &[u64], headroom_bytes: u64) -> Result<Option<u64>> {
        self.device().api()?;
        let unit: Vec<_> = unit.iter().copied().filter(|bytes| *bytes > 0).collect();
        if unit.is_empty() {
            return Err(Error::invalid("a unit that takes no memory fits any number of times: give its sizes"));
        }
        let (cap, ceiling) = (self.device().size_cap().max(1), self.executor.figures(0).limit_bytes);
        let ceiling = ceiling.or(self.device().total_global_memory()).unwrap_or(u64::MAX);
        if headroom_bytes > ceiling || headroom_bytes / cap > MAX_BUFFERS {
            return Ok(Some(0));
        }
        let headroom = (0..headroom_bytes.div_ceil(cap)).map(|index| cap.min(headroom_bytes - index * cap));
        let fit = |count: u64| {
            let units = unit.iter().copied().cycle().take(count as usize * unit.len());
            self.outlook(&fixed.iter().copied().chain(units).chain(headroom.clone()).collect::<Vec<_>>(), None).fit
        };
        let most = (MAX_BUFFERS / unit.len() as u64).max(1);
        // Doubling, until some count is known to be too many, and then halving.
        let (mut enough, mut too_many) = (0, None);
        while too_many != Some(enough + 1) {
            let count = too_many.map_or((2 * enough).clamp(1, most + 1), |too_many: u64| too_many.midpoint(enough));
            match fit(count) {
                Fit::Yes if count > most => {
                    return Err(Error::invalid(format!("over {MAX_BUFFERS} buffers fit: ask about larger ones")));
                }
                Fit::Yes => enough = count,
                Fit::No { .. } => too_many = Some(count),
                Fit::Unknown => return Ok(None),
            }
        }
        Ok(Some(enough))
    }
}
