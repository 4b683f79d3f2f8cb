//! Writing a pickle in which each text, frame and stack stands once, and is referred to afterwards.
//!
//! Serde's picklers cannot share values. The opcodes are those of protocol 4 that PyTorch's viewer reads too.

use std::collections::HashMap;
use std::io::{self, Write};

use crate::types::{CallStack, Frame};

/// Python's own pickler adds this many items to a list at a time, so that a reader's stack stays small.
const BATCH: usize = 1000;

#[derive(Clone, Copy, Debug)]
pub enum Value<'a> {
    Bool(bool),
    Int(i64),
    Text(&'a str),
    Stack(&'a CallStack),
}

/// A large `u64` is pickled in nine bytes, which the viewer reads as a `BigInt` and fails to add up.
pub fn int(value: u64) -> Value<'static> {
    Value::Int(i64::try_from(value).unwrap_or(i64::MAX))
}

#[derive(Debug)]
pub struct Pickler<W> {
    output: W,
    /// The number under which each value was kept.
    texts: HashMap<Box<str>, u32>,
    frames: HashMap<Frame, u32>,
    stacks: HashMap<CallStack, u32>,
    /// The same, by address, which is faster to hash. The stack is held so that no other gets its address.
    stacks_seen: HashMap<usize, (u32, CallStack)>,
    kept: u32,
}

impl<W: Write> Pickler<W> {
    pub fn write(output: W, root: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        let (texts, frames, stacks, stacks_seen) = Default::default();
        let mut pickler = Self { output, texts, frames, stacks, stacks_seen, kept: 0 };
        pickler.output.write_all(&[0x80, 4])?; // PROTO
        root(&mut pickler)?;
        pickler.output.write_all(b".")?; // STOP
        pickler.output.flush()
    }

    /// A dict of `fields`, and of the keys and values that `more` writes in turn.
    pub fn dict(
        &mut self,
        fields: &[(&str, Value<'_>)],
        more: impl FnOnce(&mut Self) -> io::Result<()>,
    ) -> io::Result<()> {
        self.output.write_all(b"}(")?; // EMPTY_DICT, MARK
        fields.iter().try_for_each(|&(key, value)| self.text(key).and_then(|()| self.value(value)))?;
        more(self)?;
        self.output.write_all(b"u") // SETITEMS
    }

    pub fn list<T>(
        &mut self,
        items: impl IntoIterator<Item = T>,
        mut write: impl FnMut(&mut Self, T) -> io::Result<()>,
    ) -> io::Result<()> {
        self.output.write_all(b"]")?; // EMPTY_LIST
        let mut items = items.into_iter().peekable();
        while items.peek().is_some() {
            self.output.write_all(b"(")?; // MARK
            items.by_ref().take(BATCH).try_for_each(|item| write(self, item))?;
            self.output.write_all(b"e")?; // APPENDS
        }
        Ok(())
    }

    pub fn text(&mut self, text: &str) -> io::Result<()> {
        if let Some(&number) = self.texts.get(text) {
            return self.recall(number);
        }
        self.unshared_text(text)?;
        self.keep().map(|number| _ = self.texts.insert(text.into(), number))
    }

    fn value(&mut self, value: Value<'_>) -> io::Result<()> {
        match value {
            Value::Bool(is_true) => self.output.write_all(&[if is_true { 0x88 } else { 0x89 }]), // NEWTRUE, NEWFALSE
            Value::Int(int) => match (u8::try_from(int), i32::try_from(int)) {
                (Ok(byte), _) => self.output.write_all(&[b'K', byte]), // BININT1
                (_, Ok(int)) => self.opcode(b'J', int as u32),         // BININT
                _ => self.output.write_all(&[0x8a, 8]).and_then(|()| self.output.write_all(&int.to_le_bytes())), // LONG1
            },
            Value::Text(text) => self.text(text),
            Value::Stack(stack) => self.stack(stack),
        }
    }

    fn stack(&mut self, stack: &CallStack) -> io::Result<()> {
        let address = stack.frames().as_ptr().addr();
        if let Some(&(number, _)) = self.stacks_seen.get(&address) {
            return self.recall(number);
        }
        if let Some(&number) = self.stacks.get(stack) {
            return self.recall(number);
        }
        match stack.frames() {
            [only] => self.list([only], Self::unshared_frame)?,
            frames => self.list(frames, Self::frame)?,
        }
        let number = self.keep()?;
        self.stacks.insert(stack.clone(), number);
        self.stacks_seen.insert(address, (number, stack.clone()));
        Ok(())
    }

    fn frame(&mut self, frame: &Frame) -> io::Result<()> {
        if let Some(&number) = self.frames.get(frame) {
            return self.recall(number);
        }
        let (file, line, name) =
            (Value::Text(&frame.file), Value::Int(frame.line.into()), Value::Text(&frame.function));
        self.dict(&[("filename", file), ("line", line), ("name", name)], |_| Ok(()))?;
        self.keep().map(|number| _ = self.frames.insert(frame.clone(), number))
    }

    /// For a Rust call site. Rust's `serde-pickle` cannot read a shared value that holds shared ones.
    fn unshared_frame(&mut self, frame: &Frame) -> io::Result<()> {
        self.dict(&[], |out| {
            ["filename", &frame.file, "line"].into_iter().try_for_each(|text| out.unshared_text(text))?;
            out.value(Value::Int(frame.line.into()))?;
            ["name", &frame.function].into_iter().try_for_each(|text| out.unshared_text(text))
        })
    }

    fn unshared_text(&mut self, text: &str) -> io::Result<()> {
        self.opcode(b'X', u32::try_from(text.len()).map_err(io::Error::other)?)?; // BINUNICODE
        self.output.write_all(text.as_bytes())
    }

    /// Keeps the value that was just written.
    fn keep(&mut self) -> io::Result<u32> {
        self.kept += 1;
        self.output.write_all(&[0x94]).map(|()| self.kept - 1) // MEMOIZE
    }

    fn recall(&mut self, number: u32) -> io::Result<()> {
        match u8::try_from(number) {
            Ok(byte) => self.output.write_all(&[b'h', byte]), // BINGET
            Err(_) => self.opcode(b'j', number),              // LONG_BINGET
        }
    }

    fn opcode(&mut self, opcode: u8, argument: u32) -> io::Result<()> {
        let [a, b, c, d] = argument.to_le_bytes();
        self.output.write_all(&[opcode, a, b, c, d])
    }
}
