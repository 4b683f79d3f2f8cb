//! A snapshot's frames, which run from the innermost outward and may mix C++ with Python.

use foldhash::HashMap;

use super::fields::{Dict, Fields, Key};
use crate::error::Result;
use crate::read::pickle::{Kind, Place, Value};
use crate::recording::{AUTOGRAD_ENGINE, MARKER_FILE, NONE, OPERATOR_FILE, Origins, Role};
use crate::text::clipped;

const NATIVE_ENDINGS: &str = "c cc cpp cxx h hpp cu cuh inc tcc S s so hip";
/// The common overloads whose names are in lower case, and so look like part of the operator's.
const OVERLOADS: &str = "_dtype_layout _dtype _device _memory_format _dim _int _self _input _other _vec";
const NATIVE_LIBRARIES: [&str; 7] = ["c10::", "at::", "torch::", "std::", "/usr/", "libc", "libstdc++"];

#[derive(Clone, Copy)]
enum Reading {
    Frame(u32),
    /// A C++ program's own line. In a Python program such lines are the interpreter's and extensions'.
    Native(u32),
    Skipped,
}

pub struct Stacks<'a> {
    fields: &'a Fields<'a>,
    pub origins: &'a mut Origins,
    stacks: HashMap<Place, u32>,
    /// By file, line and function.
    frames: HashMap<[Value; 3], Reading>,
    texts: HashMap<Value, u32>,
}

impl<'a> Stacks<'a> {
    pub fn new(fields: &'a Fields<'a>, origins: &'a mut Origins) -> Self {
        Self { fields, origins, stacks: HashMap::default(), frames: HashMap::default(), texts: HashMap::default() }
    }

    pub fn text(&mut self, value: Value) -> Result<u32> {
        let Some(text) = self.fields.store.text(value).filter(|text| !text.is_empty()) else { return Ok(NONE) };
        if let Some(&number) = self.texts.get(&value) {
            return Ok(number);
        }
        let number = self.origins.add_text(text)?;
        self.texts.insert(value, number);
        Ok(number)
    }

    pub fn stack(&mut self, owner: Dict<'_>) -> Result<u32> {
        let list = owner.get(Key::frames);
        let Some(place) = self.fields.store.place(list, Kind::List) else { return Ok(NONE) };
        if let Some(&stack) = self.stacks.get(&place) {
            return Ok(stack);
        }
        let frames = self.fields.list(list)?.iter().rev().map(|&frame| self.frame(frame));
        let frames = frames.collect::<Result<Vec<_>>>()?;
        let is_native = !frames
            .iter()
            .any(|frame| matches!(*frame, Reading::Frame(frame) if self.origins.frame(frame).role != Role::Operator));
        let mut stack = NONE;
        for reading in frames {
            let frame = match reading {
                Reading::Frame(frame) => frame,
                Reading::Native(frame) if is_native => frame,
                _ => continue,
            };
            // An operator's own calls to others say nothing more.
            if self.origins.frame(frame).role != Role::Operator || self.origins.summary(stack).operator == NONE {
                stack = self.origins.add_call(stack, frame)?;
            }
        }
        self.stacks.insert(place, stack);
        Ok(stack)
    }

    fn frame(&mut self, frame: Value) -> Result<Reading> {
        let frame = self.fields.dict(frame, "a frame")?;
        let key = [Key::filename, Key::line, Key::name].map(|key| frame.get(key));
        if let Some(&reading) = self.frames.get(&key) {
            return Ok(reading);
        }
        let (file, function) = (clipped(frame.text(Key::filename)), clipped(frame.text(Key::name)));
        let line = frame.int(Key::line).and_then(|line| line.try_into().ok()).unwrap_or(0);
        let ending = file.rsplit_once('.').map_or("", |(_, ending)| ending);
        let is_native = matches!(file, "" | "??")
            || file.contains(".so.")
            || NATIVE_ENDINGS.split(' ').any(|native| native == ending);
        let reading = if file == OPERATOR_FILE || file == MARKER_FILE {
            let role = if file == OPERATOR_FILE { Role::Operator } else { Role::Marker };
            Reading::Frame(self.origins.add_frame("", 0, function, role)?)
        } else if !is_native && (line > 0 || ending == "py") {
            Reading::Frame(self.origins.add_frame(file, line, function, Role::of(file))?)
        } else if let Some(name) = operator(function) {
            Reading::Frame(self.origins.add_frame("", 0, &name, Role::Operator)?)
        } else if function.starts_with("torch::autograd::Engine::evaluate_function") {
            Reading::Frame(self.origins.add_frame("", 0, AUTOGRAD_ENGINE, Role::Marker)?)
        } else if line > 0
            && ending != "so"
            && !file.contains(".so.")
            && !NATIVE_LIBRARIES.iter().any(|it| function.starts_with(it) || file.contains(it))
        {
            Reading::Native(self.origins.add_frame(file, line, function, Role::User)?)
        } else {
            Reading::Skipped
        };
        self.frames.insert(key, reading);
        Ok(reading)
    }
}

/// The dispatcher's entry to an operator, or a node of the backward pass.
fn operator(symbol: &str) -> Option<String> {
    if let Some(rest) = symbol.strip_prefix("at::_ops::") {
        // An overload follows the name, as in `add_Tensor`.
        let name = rest.split_once("::call(")?.0;
        let overload = name.match_indices('_').find(|(at, _)| name[at + 1..].starts_with(char::is_uppercase));
        let name = overload.map_or(name, |(at, _)| &name[..at]);
        return Some(format!("aten::{}", OVERLOADS.split(' ').find_map(|it| name.strip_suffix(it)).unwrap_or(name)));
    }
    let name = symbol.strip_prefix("torch::autograd::")?.split_once("::apply(")?.0;
    name.strip_prefix("generated::").or((name == "AccumulateGrad").then_some(name)).map(str::to_owned)
}
