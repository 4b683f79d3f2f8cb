//! Handles whose meaning only their backend knows.

/// A driver allocation or a reserved address range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawAllocation(pub u64);

/// An allocation of pinned host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawPinned(pub u64);

/// A piece of physical memory that can be mapped into a reserved range.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawPage(pub u64);

/// A queue whose work runs in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(pub u64);

impl RawStream {
    /// The stream that every device has without being asked. It is never destroyed.
    pub const DEFAULT: Self = Self(0);
}

/// A point in a stream's work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawEvent(pub u64);

/// A run of bytes inside an allocation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The allocation that holds the bytes.
    pub allocation: RawAllocation,
    /// Bytes from the start of the allocation.
    pub offset: u64,
    /// Length in bytes.
    pub len: u64,
}

impl Span {
    /// The `len` bytes from `offset` in this span.
    pub(crate) fn part(self, offset: u64, len: u64) -> Self {
        Self { offset: self.offset + offset, len, ..self }
    }
}

/// The host side of an asynchronous copy. Its length is that of the device side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PinnedSpan {
    /// The pinned allocation that holds the bytes.
    pub allocation: RawPinned,
    /// Bytes from the start of the allocation.
    pub offset: u64,
}
