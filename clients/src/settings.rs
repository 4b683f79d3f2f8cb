//! What a user asks of a pool.

use highwater::{Backing, Error};

/// A pool's settings, before they meet a device.
#[derive(Clone, Copy, Debug, Default)]
pub struct Settings {
    /// In bytes.
    pub limit: Option<u64>,
    /// Of the device's total.
    pub limit_fraction: Option<f64>,
    /// `None` leaves the choice to the pool.
    pub backing: Option<Backing>,
    /// The size of a page or a block.
    pub unit_bytes: Option<u64>,
}

impl Settings {
    /// # Errors
    ///
    /// If both limits are given, or `backing` names none.
    pub fn new(
        limit: Option<u64>,
        limit_fraction: Option<f64>,
        backing: Option<&str>,
        unit_bytes: Option<u64>,
    ) -> highwater::Result<Self> {
        if limit.is_some() && limit_fraction.is_some() {
            return Err(Error::InvalidArgument("give limit or limit_fraction, not both".into()));
        }
        Ok(Self { limit, limit_fraction, backing: backing.map(str::parse).transpose()?, unit_bytes })
    }

    /// A builder with these settings.
    pub fn builder(self, device: &highwater::Device) -> highwater::PoolBuilder {
        let mut builder = highwater::Pool::builder(device);
        if let Some(bytes) = self.limit {
            builder = builder.limit(bytes);
        }
        if let Some(fraction) = self.limit_fraction {
            builder = builder.limit_fraction(fraction);
        }
        if let Some(backing) = self.backing {
            builder = builder.backing(backing);
        }
        if let Some(bytes) = self.unit_bytes {
            builder = builder.unit_bytes(bytes);
        }
        builder
    }
}
