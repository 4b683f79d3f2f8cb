//! A layer of Vulkan's loader: how it joins the chains of an instance and a device. It is in no other call's way.
#![allow(unsafe_code)]

mod layout;
mod memory;

use std::ffi::{CStr, c_char};
use std::mem::transmute;
use std::sync::atomic::AtomicU64;

use layout::*;

use crate::event::{Api, Event};
use crate::place::Place;
use crate::session::{settings, tell};
use crate::system::{self, Register};

/// That of `vkNegotiateLoaderLayerInterfaceVersion`.
const INTERFACE: u32 = 2;
const LINK_INFO: u32 = 0;

/// An instance, a device, or a child of one that can be dispatched on.
type Handle = Place<usize>;
type Lookup = extern "C" fn(Handle, *const c_char) -> usize;

/// Calls the next layer's function of that name, for an [`Instance`] or a [`Device`].
macro_rules! next {
    ($table:expr, $name:expr, ($($argument:expr => $type:ty),*) -> $result:ty) => {
        $table.function($name).map(|function| {
            // SAFETY: Vulkan's function of this name has these parameters.
            let function = unsafe { std::mem::transmute::<usize, extern "C" fn($($type),*) -> $result>(function) };
            function($($argument),*)
        })
    };
}

use next;

/// By the loader's key, which is the first word of each of their handles.
static INSTANCES: Register<Instance> = Register::new();
static DEVICES: Register<Device> = Register::new();

/// The next layer's functions, which must be asked for as the chain is made.
struct Functions(Vec<(&'static CStr, usize)>);

impl Functions {
    fn new(names: impl Iterator<Item = &'static CStr>, find: impl Fn(&CStr) -> usize) -> Self {
        Self(names.map(|name| (name, find(name))).filter(|&(_, function)| function != 0).collect())
    }

    fn function(&self, name: &CStr) -> Option<usize> {
        self.0.iter().find(|(known, _)| *known == name).map(|&(_, function)| function)
    }
}

struct Instance {
    handle: usize,
    lookup: Lookup,
    next: Functions,
    /// The place of each of its physical devices, which tells them apart across instances.
    cards: Register<u64>,
    card_count: AtomicU64,
}

struct Device {
    key: usize,
    lookup: Lookup,
    next: Functions,
    card: memory::Card,
}

fn instance_of(handle: Handle) -> Option<&'static Instance> {
    INSTANCES.get(handle.get()?)
}

fn device_of(handle: Handle) -> Option<&'static Device> {
    DEVICES.get(handle.get()?)
}

/// Takes our link off the loader's list: the next layer's `vkGetInstanceProcAddr`, and the word after that.
fn take_link(info: Place<u8>, kind: u32) -> Option<(Lookup, Option<Lookup>)> {
    let list = chained(info, kind).find(|it| it.field(FIRST).get() == Some(LINK_INFO))?.field(FIRST + 8);
    let link: Place<u8> = list.get()?;
    list.set(link.field(0).get()?);
    Some((link.field::<Option<Lookup>>(8).get()??, link.field(16).get()?))
}

extern "C" fn create_instance(info: Place<u8>, allocator: usize, out: Place<Handle>) -> i32 {
    let Some((lookup, _)) = take_link(info, INSTANCE_LINK) else { return INITIALIZATION_FAILED };
    let first = Functions::new([c"vkCreateInstance"].into_iter(), |name| lookup(Place::NULL, name.as_ptr()));
    let status =
        next!(first, c"vkCreateInstance", (info => Place<u8>, allocator => usize, out => Place<Handle>) -> i32);
    if let Some((handle, key)) = out.get().filter(|_| status == Some(0)).and_then(|it| Some((it, it.get()?))) {
        let names = memory::instance_hooks().into_iter().map(|(name, _)| name).chain(memory::INSTANCE_QUESTIONS);
        let next = Functions::new(names, |name| lookup(handle, name.as_ptr()));
        let (cards, card_count) = (Register::new(), AtomicU64::new(0));
        INSTANCES.add(key, Instance { handle: handle.address(), lookup, next, cards, card_count });
        tell(Event::Attached { api: Api::Vulkan });
    }
    status.unwrap_or(INITIALIZATION_FAILED)
}

extern "C" fn create_device(card: Handle, info: Place<u8>, allocator: usize, out: Place<Handle>) -> i32 {
    let (Some(instance), Some((outer, Some(lookup)))) = (instance_of(card), take_link(info, DEVICE_LINK)) else {
        return INITIALIZATION_FAILED;
    };
    // SAFETY: it is the handle of the instance that the card is of.
    let of_instance = |name: &CStr| outer(unsafe { transmute::<usize, Handle>(instance.handle) }, name.as_ptr());
    let first = Functions::new([c"vkCreateDevice"].into_iter(), of_instance);
    let status = next!(first, c"vkCreateDevice", (card => Handle, info => Place<u8>, allocator => usize, out => Place<Handle>) -> i32);
    if let Some((handle, key)) = out.get().filter(|_| status == Some(0)).and_then(|it| Some((it, it.get()?))) {
        let names = memory::device_hooks().into_iter().map(|(name, _)| name).chain(memory::DEVICE_QUESTIONS);
        // Loaders look for this one among the instance's functions, though it takes a device.
        let next = Functions::new(names, |name| match lookup(handle, name.as_ptr()) {
            0 if name == c"vkSetDebugUtilsObjectNameEXT" => of_instance(name),
            function => function,
        });
        DEVICES.add(key, Device { key, lookup, next, card: memory::Card::new(instance, card) });
    }
    status.unwrap_or(INITIALIZATION_FAILED)
}

/// Ours, where there is a function below to pass the call on to.
fn hooked(name: &[u8], below: usize, hooks: impl IntoIterator<Item = (&'static CStr, usize)>) -> usize {
    let mut hooks = hooks.into_iter().filter(|_| below != 0 && settings().is_some());
    hooks.find(|(known, _)| known.to_bytes() == name).map_or(below, |(_, hook)| hook)
}

extern "C" fn instance_function(handle: Handle, name: *const c_char) -> usize {
    // SAFETY: the loader has passed a text.
    match unsafe { system::text(name) } {
        b"vkGetInstanceProcAddr" => instance_function as *const () as usize,
        b"vkGetDeviceProcAddr" => device_function as *const () as usize,
        b"vkCreateInstance" => create_instance as *const () as usize,
        b"vkCreateDevice" => create_device as *const () as usize,
        text => {
            let below = instance_of(handle).map_or(0, |instance| (instance.lookup)(handle, name));
            hooked(text, below, memory::instance_hooks().into_iter().chain(memory::device_hooks()))
        }
    }
}

extern "C" fn device_function(handle: Handle, name: *const c_char) -> usize {
    // SAFETY: the loader has passed a text.
    match unsafe { system::text(name) } {
        b"vkGetDeviceProcAddr" => device_function as *const () as usize,
        text => hooked(text, device_of(handle).map_or(0, |it| (it.lookup)(handle, name)), memory::device_hooks()),
    }
}

/// The layer's manifest gives this name for `vkNegotiateLoaderLayerInterfaceVersion`.
#[cfg_attr(highwater_exports, unsafe(no_mangle))]
extern "C" fn highwater_negotiate(interface: Place<u8>) -> i32 {
    if interface.field(FIRST).get() < Some(INTERFACE) {
        return INITIALIZATION_FAILED;
    }
    interface.field(FIRST).set(INTERFACE);
    interface.field(FIRST + 8).set([instance_function as *const () as usize, device_function as *const () as usize, 0]);
    0
}
