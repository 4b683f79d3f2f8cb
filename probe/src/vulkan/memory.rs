//! The layer's functions: blocks, what is bound in them, its names, and the heaps' sizes.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::sync::atomic::Ordering;

use super::layout::*;
use super::{Device, Handle, Instance, device_of, instance_of, next};
use crate::event::{Api, Event, Memory};
use crate::ledger::{self, About, HeapKey, Made, Request, Space};
use crate::place::Place;
use crate::session::{session, tell};
use crate::stack::unwind;
use crate::system;

pub const INSTANCE_QUESTIONS: [&CStr; 1] = [c"vkGetPhysicalDeviceProperties"];
pub const DEVICE_QUESTIONS: [&CStr; 4] = [
    c"vkGetBufferMemoryRequirements",
    c"vkGetImageMemoryRequirements",
    c"vkGetImageMemoryRequirements2",
    c"vkGetImageMemoryRequirements2KHR",
];

/// Defines a function that lists hooks. In each, `$table` is that of its first parameter, and `$call` passes the call on.
macro_rules! hooks {
    ($list:ident, $find:ident, $table:ident, $call:ident, $own:ident;
        $(fn $name:ident($first:ident $(, $parameter:ident: $type:ty)*) -> $result:ty $body:block)*) => {
        pub fn $list() -> Vec<(&'static CStr, usize)> {
            vec![$((crate::lookup::text(concat!(stringify!($name), "\0")), $name as *const () as usize)),*]
        }

        $(
            #[allow(non_snake_case, unused_variables)]
            extern "C" fn $name($first: Handle, $($parameter: $type),*) -> $result {
                let Some($table) = $find($first) else { return Default::default() };
                let ($own, name) = (stringify!($name), const { crate::lookup::text(concat!(stringify!($name), "\0")) });
                let $call = || next!($table.next, name, ($first => Handle $(, $parameter => $type)*) -> $result).unwrap_or_default();
                $body
            }
        )*
    };
}

/// A physical device, as it really is.
pub struct Card {
    place: u64,
    name: Vec<u8>,
    heaps: Heaps,
}

impl Instance {
    fn place(&self, card: Handle) -> u64 {
        self.cards.get(card.address()).map_or(card.address() as u64, |&place| place)
    }

    fn add(&self, handle: Place<u8>) {
        if let Some(card) = handle.field(0).get().filter(|&card| self.cards.get(card).is_none()) {
            self.cards.add(card, self.card_count.fetch_add(1, Ordering::Relaxed));
        }
    }

    fn add_group(&self, group: Place<u8>) {
        let count = group.field::<u32>(FIRST).get().unwrap_or(0) as usize;
        (0..count).for_each(|index| self.add(group.field(GROUP_CARDS + index * size_of::<usize>())));
    }
}

/// Visits what a call has listed, which may be only the start of the list.
fn enumerated(status: i32, count: Place<u32>, list: Place<u8>, bytes_each: usize, visit: impl Fn(Place<u8>)) -> i32 {
    let count = count.get().filter(|_| status >= 0 && list.address() != 0).unwrap_or(0);
    (0..count as usize).for_each(|index| visit(list.field(index * bytes_each)));
    status
}

fn heap_key(place: u64, index: usize, heap: Heap) -> HeapKey {
    let memory = if heap.flags & DEVICE_LOCAL == 0 { Memory::Host } else { Memory::Device };
    HeapKey { api: Api::Vulkan, memory, device: (place, index as u32) }
}

impl Card {
    pub(super) fn new(instance: &Instance, card: Handle) -> Self {
        type Properties = [u64; PROPERTIES_BYTES / 8];
        let (mut properties, mut heaps): (Properties, _) = ([0; _], Heaps::default());
        next!(instance.next, c"vkGetPhysicalDeviceProperties", (card => Handle, &mut properties => &mut Properties) -> ());
        next!(instance.next, c"vkGetPhysicalDeviceMemoryProperties", (card => Handle, &mut heaps => &mut Heaps) -> ());
        let bytes = Vec::from_iter(properties.iter().flat_map(|word| word.to_ne_bytes()).skip(DEVICE_NAME));
        Self { place: instance.place(card), name: system::filled(&bytes), heaps }
    }
}

/// Under a limit, a heap's usage is that of the program's own blocks, and its budget is what the limit leaves besides.
fn shrink(instance: &Instance, card: Handle, properties: Place<Heaps>, budget: Option<Place<u8>>) {
    let Some(mut all) = properties.get() else { return };
    for (index, heap) in all.heaps.iter_mut().enumerate().take(all.count as usize) {
        let Some(limit) = heap_key(0, index, *heap).limit_bytes() else { continue };
        heap.bytes = heap.bytes.min(limit);
        let Some(budget) = budget else { continue };
        let [allowed, usage] = [FIRST, USAGE].map(|array| budget.field::<u64>(array + index * 8));
        // A driver that lacks the extension leaves the structure as it was.
        if let Some((real @ 1.., taken)) = allowed.get().zip(usage.get()) {
            let used = heap_key(instance.place(card), index, *heap).used_bytes();
            allowed.set(used.saturating_add(real.saturating_sub(taken)).clamp(1, heap.bytes.max(1)));
            usage.set(used);
        }
    }
    properties.set(all);
}

hooks! { instance_hooks, instance_of, instance, call, own;
    // Only the loader may ask these, under a lock of its own.
    fn vkEnumeratePhysicalDevices(handle, count: Place<u32>, cards: Place<u8>) -> i32 {
        enumerated(call(), count, cards, size_of::<usize>(), |card| instance.add(card))
    }

    fn vkEnumeratePhysicalDeviceGroups(handle, count: Place<u32>, groups: Place<u8>) -> i32 {
        enumerated(call(), count, groups, GROUP_BYTES, |group| instance.add_group(group))
    }

    fn vkEnumeratePhysicalDeviceGroupsKHR(handle, count: Place<u32>, groups: Place<u8>) -> i32 {
        enumerated(call(), count, groups, GROUP_BYTES, |group| instance.add_group(group))
    }

    fn vkGetPhysicalDeviceMemoryProperties(card, out: Place<Heaps>) -> () {
        call();
        shrink(instance, card, out, None);
    }

    fn vkGetPhysicalDeviceMemoryProperties2(card, out: Place<u8>) -> () {
        call();
        shrink(instance, card, out.field(FIRST), chained(out, BUDGET).next());
    }

    fn vkGetPhysicalDeviceMemoryProperties2KHR(card, out: Place<u8>) -> () {
        call();
        shrink(instance, card, out.field(FIRST), chained(out, BUDGET).next());
    }
}

/// A buffer or an image, or one plane of an image whose planes are bound apart.
struct Binding {
    kind: u32,
    handle: u64,
    plane: Option<u32>,
    memory: u64,
    offset: u64,
}

impl Device {
    fn space(&self) -> Space {
        Space::Device(self.key)
    }

    /// The key is an aligned address, and the three kinds differ in their last bits.
    fn object(&self, kind: u32, handle: u64) -> (u64, u64) {
        (self.key as u64 + u64::from(kind % 8), handle)
    }

    fn required_bytes(&self, device: Handle, &Binding { kind, handle, plane, .. }: &Binding) -> Option<u64> {
        let Some(plane) = plane else {
            let (name, mut answer) = (DEVICE_QUESTIONS[usize::from(kind == IMAGE)], [0; 3]);
            return next!(self.next, name, (device => Handle, handle => u64, &mut answer => &mut [u64; 3]) -> ())
                .map(|()| answer[0]);
        };
        let plane = [u64::from(PLANE_QUESTION), 0, u64::from(plane)];
        let question = [u64::from(IMAGE_QUESTION), plane.as_ptr() as u64, handle];
        let mut answer = [u64::from(REQUIREMENTS), 0, 0, 0, 0];
        let ask = |&name| next!(self.next, name, (device => Handle, &question => &[u64; 3], &mut answer => &mut [u64; 5]) -> ());
        DEVICE_QUESTIONS[2..].iter().find_map(ask).map(|()| answer[2])
    }

    #[inline(always)]
    fn bound(&self, device: Handle, call: &str, bindings: impl IntoIterator<Item = Binding>, status: i32) -> i32 {
        let mut addresses = None;
        // A swapchain's image is bound to no block.
        for binding in bindings.into_iter().filter(|it| status == 0 && it.memory != 0 && ledger::is_outermost()) {
            let Some(bytes) = self.required_bytes(device, &binding) else { continue };
            let (addresses, mut session) = (addresses.get_or_insert_with(unwind), session());
            if let Some(block) = session.ledger.serial((self.space(), binding.memory)) {
                let (object, offset) = (self.object(binding.kind, binding.handle), binding.offset);
                session.link.send_with_stack(call, addresses, |stack| Event::Bind {
                    object,
                    block,
                    offset,
                    bytes,
                    stack,
                });
            }
        }
        status
    }

    fn named(&self, info: Place<u8>, status: i32) -> i32 {
        let fields = || Some((info.field(FIRST).get()?, info.field(NAMED_HANDLE).get()?, info.field(NAME).get()?));
        let Some((kind @ MEMORY..=IMAGE, handle, name)): Option<(u32, u64, *const c_char)> = fields() else {
            return status;
        };
        // SAFETY: the program has passed a text, or null to take a name away.
        let (name, mut session) = (unsafe { system::text(name) }, session());
        match session.ledger.serial((self.space(), handle)) {
            _ if kind != MEMORY => session.link.send(Event::Name { object: self.object(kind, handle), name }),
            Some(block) => session.link.send(Event::NameBlock { block, name }),
            None => {}
        }
        status
    }
}

fn listed(kind: u32, count: u32, infos: Place<u8>) -> impl Iterator<Item = Binding> {
    (0..count as usize).map(move |index| infos.field::<u8>(index * BINDING_BYTES)).filter_map(move |info| {
        let plane = chained(info, PLANE_BINDING).find_map(|it| it.field(FIRST).get());
        let [handle, memory, offset] = [FIRST, BOUND_MEMORY, BOUND_OFFSET].map(|offset| info.field(offset).get());
        Some(Binding { kind, handle: handle?, plane, memory: memory?, offset: offset? })
    })
}

// An object's end is told before the driver hears of it, since another thread may then be given its handle.
hooks! { device_hooks, device_of, table, call, own;
    fn vkAllocateMemory(device, info: Place<u8>, allocator: usize, out: Place<u64>) -> i32 {
        let (Card { place, name, heaps }, space) = (&table.card, table.space());
        let asked = || {
            let index = heaps.types.get(info.field::<u32>(TYPE_INDEX).get()? as usize)?[1] as usize;
            Some((info.field(FIRST).get()?, index, *heaps.heaps.get(index)?))
        };
        let (Some((bytes, index, heap)), mut status) = (asked().filter(|_| ledger::is_outermost()), 0) else { return call() };
        let part = (heaps.count > 1).then_some(index as u64);
        let about = || About { name: name.clone(), ordinal: None, part, total_bytes: Some(heap.bytes) };
        let make = || {
            status = call();
            match (status, (status == 0).then(|| out.get()).flatten()) {
                (_, Some(handle)) => Made::Block { key: (space, handle), bytes },
                (OUT_OF_DEVICE_MEMORY, _) => Made::Full(None),
                _ => Made::Nothing,
            }
        };
        let request = Request { call: own, heap: heap_key(*place, index, heap), bytes, owner: Some((space, 0)) };
        if request.serve(about, make, drop) { status } else { OUT_OF_DEVICE_MEMORY }
    }

    fn vkFreeMemory(device, memory: u64, allocator: usize) -> () {
        ledger::release(table.space(), memory..=memory, || 0);
        call();
    }

    fn vkDestroyDevice(device, allocator: usize) -> () {
        ledger::abandon((table.space(), 0), || true);
        call();
    }

    fn vkDestroyBuffer(device, handle: u64, allocator: usize) -> () {
        tell(Event::Destroy { object: table.object(BUFFER, handle) });
        call();
    }

    fn vkDestroyImage(device, handle: u64, allocator: usize) -> () {
        tell(Event::Destroy { object: table.object(IMAGE, handle) });
        call();
    }

    fn vkBindBufferMemory(device, handle: u64, memory: u64, offset: u64) -> i32 {
        table.bound(device, own, [Binding { kind: BUFFER, handle, plane: None, memory, offset }], call())
    }

    fn vkBindImageMemory(device, handle: u64, memory: u64, offset: u64) -> i32 {
        table.bound(device, own, [Binding { kind: IMAGE, handle, plane: None, memory, offset }], call())
    }

    fn vkBindBufferMemory2(device, count: u32, infos: Place<u8>) -> i32 { table.bound(device, own, listed(BUFFER, count, infos), call()) }
    fn vkBindBufferMemory2KHR(device, count: u32, infos: Place<u8>) -> i32 { table.bound(device, own, listed(BUFFER, count, infos), call()) }
    fn vkBindImageMemory2(device, count: u32, infos: Place<u8>) -> i32 { table.bound(device, own, listed(IMAGE, count, infos), call()) }
    fn vkBindImageMemory2KHR(device, count: u32, infos: Place<u8>) -> i32 { table.bound(device, own, listed(IMAGE, count, infos), call()) }

    // The older extension has the same numbers for these three kinds.
    fn vkSetDebugUtilsObjectNameEXT(device, info: Place<u8>) -> i32 { table.named(info, call()) }
    fn vkDebugMarkerSetObjectNameEXT(device, info: Place<u8>) -> i32 { table.named(info, call()) }

    fn vkQueuePresentKHR(queue, info: usize) -> i32 {
        tell(Event::Present);
        call()
    }
}
