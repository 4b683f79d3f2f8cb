//! A device on which every call succeeds and does nothing, where a copy of a pool can rehearse.
#![allow(unsafe_code)]

use crate::backend::*;
use crate::{AttrValue, Device, DeviceAttr, Reading};

/// A device with the rounding and caps of `real`, and gauges that stay silent.
pub(crate) fn stage(real: &Device) -> Device {
    let stage = open(real.id(), Box::new(Stage { properties: *real.properties(), size_cap: real.size_cap() }));
    stage.books().ledger.feed.is_muted = true;
    stage
}

struct Stage {
    properties: Properties,
    size_cap: u64,
}

macro_rules! answers {
    ($($($word:ident)+ ($($argument:ty),*) -> $output:ty = $value:expr;)*) => {
        $($($word)+ (&self, $(_: $argument),*) -> DriverResult<$output> { Ok($value) })*
    };
}

// SAFETY: no buffer is ever made on this device, so nothing reads or writes its memory.
unsafe impl DeviceApi for Stage {
    fn attr(&self, attr: DeviceAttr) -> Option<AttrValue> {
        (attr == DeviceAttr::MaxAllocationBytes).then_some(AttrValue::Int(self.size_cap))
    }

    fn properties(&self) -> Properties {
        self.properties
    }

    fn pages(&self) -> Option<&dyn PageApi> {
        Some(self)
    }

    answers! {
        fn memory() -> Reading = Reading::new("rehearsal", u64::MAX, None);
        unsafe fn alloc(u64) -> RawAllocation = RawAllocation(0);
        unsafe fn free(RawAllocation, u64) -> () = ();
        unsafe fn write(RawStream, Span, &[u8]) -> () = ();
        unsafe fn read(RawStream, Span, &mut [u8]) -> () = ();
        unsafe fn copy(RawStream, Span, Span) -> () = ();
        unsafe fn fill(RawStream, Span, u8) -> () = ();
        fn create_stream() -> RawStream = RawStream::DEFAULT;
        unsafe fn destroy_stream(RawStream) -> () = ();
        unsafe fn sync_stream(RawStream) -> () = ();
        fn sync() -> () = ();
        unsafe fn record_event(RawStream) -> RawEvent = RawEvent(0);
        unsafe fn is_event_done(RawEvent) -> bool = true;
        unsafe fn sync_event(RawEvent) -> () = ();
        unsafe fn wait_event(RawStream, RawEvent) -> () = ();
        unsafe fn destroy_event(RawEvent) -> () = ();
    }
}

// SAFETY: as above.
unsafe impl PageApi for Stage {
    answers! {
        fn granularity_bytes() -> u64 = 1;
        unsafe fn reserve(u64) -> RawAllocation = RawAllocation(0);
        unsafe fn unreserve(RawAllocation, u64) -> () = ();
        unsafe fn create_page(u64) -> RawPage = RawPage(0);
        unsafe fn destroy_page(RawPage, u64) -> () = ();
        unsafe fn map(Span, RawPage) -> () = ();
        unsafe fn unmap(Span, RawPage) -> () = ();
    }
}
