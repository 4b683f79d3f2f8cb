//! Attributes: their names and values.

use std::fmt;

macro_rules! attributes {
    ($($(#[$doc:meta])* $variant:ident, $name:ident: $kind:ident($type:ty) { $(#[$example:meta])* })*) => {
        /// A fact about a device. Each has an accessor on [`Device`](crate::Device), under its [`name`](Self::name).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DeviceAttr {
            $($(#[$doc])* #[doc = concat!("\n\nAn [`AttrValue::", stringify!($kind), "`].")] $variant,)*
        }

        impl DeviceAttr {
            /// Every attribute.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name in snake case, such as `total_global_memory`.
            pub const fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($name),)*
                }
            }
        }
    };
}

/// Passes the list of attributes to a macro. In the braces is the example of each one's accessor.
macro_rules! with_attributes {
    ($make:ident) => {
        $make! {
            /// Whether the device is there.
            Exist, exist: Bool(bool) {
                /// ```
                /// assert_eq!(highwater::device("cpu")?.exist(), Some(true));
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The most threads in one block (work-group).
            MaxThreadsPerBlock, max_threads_per_block: Int(u64) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// let threads = cpu.max_threads_per_block().map_or(1, |most| most.min(256));
                /// assert_eq!(threads, 1); // A CPU has no blocks of threads.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// Threads in a warp (wavefront, subgroup).
            WarpSize, warp_size: Int(u64) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// assert_eq!(cpu.warp_size(), None); // A CPU has no warps.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// Bytes of shared (local) memory that one block can use.
            MaxSharedMemoryPerBlock, max_shared_memory_per_block: Int(u64) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// assert_eq!(cpu.max_shared_memory_per_block(), None); // Only GPU APIs have shared memory.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The compute capability, or the API version that the device supports, as `major.minor`.
            ComputeVersion, compute_version: Text(String) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// assert_eq!(cpu.compute_version(), None); // Only GPU APIs have one.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The driver's name for the device.
            DeviceName, device_name: Text(String) {
                /// ```
                /// let sim = highwater::sim::Sim::new(8 << 30);
                /// assert!(sim.device().device_name().is_some_and(|name| name.starts_with("simulated")));
                /// ```
            }
            /// The highest clock rate, in kHz.
            MaxClockRate, max_clock_rate: Int(u64) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// // A virtual machine may not tell.
                /// assert!(cpu.max_clock_rate().is_none_or(|khz| khz > 100_000));
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The number of multiprocessors (compute units, logical cores).
            MultiProcessorCount, multi_processor_count: Int(u64) {
                /// ```
                /// let cores = std::thread::available_parallelism().ok().map(|cores| cores.get() as u64);
                /// assert_eq!(highwater::device("cpu")?.multi_processor_count(), cores);
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The most threads along each dimension of a block.
            MaxThreadDimensions, max_thread_dimensions: Dims([u64; 3]) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// assert_eq!(cpu.max_thread_dimensions(), None); // A CPU has no blocks of threads.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The number of 32-bit registers that one block can use.
            MaxRegistersPerBlock, max_registers_per_block: Int(u64) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// assert_eq!(cpu.max_registers_per_block(), None); // A CPU has no blocks of threads.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// AMD's architecture name, such as `gfx90a`.
            GcnArch, gcn_arch: Text(String) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// assert_eq!(cpu.gcn_arch(), None); // It is no GPU of AMD's.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The version of the API that the driver offers, as `major.minor` or `major.minor.patch`.
            ApiVersion, api_version: Text(String) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// assert_eq!(cpu.api_version(), None); // The CPU is reached through no API.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The driver's version, as its vendor writes it.
            DriverVersion, driver_version: Text(String) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// assert_eq!(cpu.driver_version(), None); // The CPU has no driver.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The size of the L2 cache, in bytes.
            L2CacheSizeBytes, l2_cache_size_bytes: Int(u64) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// // A virtual machine may not tell.
                /// assert!(cpu.l2_cache_size_bytes().is_none_or(|bytes| bytes >= 1024));
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The memory that the device allocates from, in bytes.
            TotalGlobalMemory, total_global_memory: Int(u64) {
                /// ```
                /// let sim = highwater::sim::Sim::new(8 << 30);
                /// let _held = sim.device().alloc(2 << 30)?;
                /// assert_eq!(sim.device().total_global_memory(), Some(8 << 30));
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The bytes that can still be allocated: the driver's own fresh figure, never above the
            /// total. Memory that a pool holds idle counts as taken.
            ///
            /// On CUDA this retains the primary context, as `cudaMemGetInfo` does. [`Device::memory`](crate::Device::memory)
            /// does not.
            AvailableGlobalMemory, available_global_memory: Int(u64) {
                /// ```
                /// let sim = highwater::sim::Sim::new(8 << 30);
                /// let _held = sim.device().alloc(2 << 30)?;
                /// assert_eq!(sim.device().available_global_memory(), Some(6 << 30));
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The alignment of an image's row pitch, in bytes.
            ImagePitchAlignment, image_pitch_alignment: Int(u64) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// assert_eq!(cpu.image_pitch_alignment(), None); // A CPU has no images.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// The 16 bytes by which the driver identifies the device.
            Uuid, uuid: Uuid(Uuid) {
                /// ```
                /// let cpu = highwater::device("cpu")?;
                /// assert_eq!(cpu.uuid(), None); // No driver identifies the CPU.
                /// # Ok::<(), highwater::Error>(())
                /// ```
            }
            /// Where the card sits on the PCI bus.
            PciAddress, pci_address: Pci(PciAddress) {
                /// ```
                /// let sim = highwater::sim::Sim::new(8 << 30);
                /// let same_card = sim.through_another_api();
                /// assert!(same_card.pci_address().is_some());
                /// assert_eq!(same_card.pci_address(), sim.device().pci_address());
                /// ```
            }
            /// The largest single allocation, in bytes.
            MaxAllocationBytes, max_allocation_bytes: Int(u64) {
                /// ```
                /// let sim = highwater::sim::Sim::builder(8 << 30).max_allocation_bytes(2 << 30).build();
                /// assert_eq!(sim.device().max_allocation_bytes(), Some(2 << 30));
                /// assert!(sim.device().alloc(3 << 30).is_err());
                /// ```
            }
        }
    };
}
pub(crate) use with_attributes;

with_attributes!(attributes);

/// The value of a [`DeviceAttr`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AttrValue {
    /// Yes or no.
    Bool(bool),
    /// A count, in the attribute's unit.
    Int(u64),
    /// A name or a version.
    Text(String),
    /// A count for each of x, y and z.
    Dims([u64; 3]),
    /// A device's identifier.
    Uuid(Uuid),
    /// A place on the PCI bus.
    Pci(PciAddress),
}

impl fmt::Display for AttrValue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Bool(value) => value.fmt(f),
            Self::Int(value) => value.fmt(f),
            Self::Text(value) => value.fmt(f),
            Self::Dims([x, y, z]) => write!(f, "{x} × {y} × {z}"),
            Self::Uuid(value) => value.fmt(f),
            Self::Pci(value) => value.fmt(f),
        }
    }
}

/// A device's identifier, shown as `xxxxxxxx-xxxx-xxxx-xxxx-xxxxxxxxxxxx`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Uuid(pub [u8; 16]);

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, byte) in self.0.iter().enumerate() {
            let dash = if matches!(index, 4 | 6 | 8 | 10) { "-" } else { "" };
            write!(f, "{dash}{byte:02x}")?;
        }
        Ok(())
    }
}

/// A place on the PCI bus, shown as `0000:3b:00.0`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PciAddress {
    /// The domain (segment).
    pub domain: u32,
    /// The bus.
    pub bus: u8,
    /// The device (slot).
    pub device: u8,
    /// The function.
    pub function: u8,
}

impl fmt::Display for PciAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { domain, bus, device, function } = self;
        write!(f, "{domain:04x}:{bus:02x}:{device:02x}.{function:x}")
    }
}
