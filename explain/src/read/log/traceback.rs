//! The calls of a traceback, as Python, IPython, Rich and pytest print them.

use super::lines::split_number;
use crate::text::clipped;

const MAX_CALLS: usize = 200;
/// After this many lines with no call, what follows is no part of it. Notebooks show a dozen lines of source for each.
const MAX_GAP_LINES: u32 = 48;

pub struct Call {
    pub file: String,
    /// 0 until it is known.
    pub line: u32,
    pub function: String,
}

#[derive(Default)]
pub struct Traceback {
    /// Outermost first.
    calls: Vec<Call>,
    gap_lines: u32,
    /// The start of a call that Rich has wrapped.
    wrapped: String,
}

/// Whether a line starts a traceback or names a call.
pub fn is_part(line: &str) -> bool {
    line.contains("Traceback (most") || call(line).is_some()
}

impl Traceback {
    pub fn is_empty(&self) -> bool {
        self.calls.is_empty() && self.wrapped.is_empty()
    }

    pub fn take(&mut self) -> Vec<Call> {
        std::mem::take(self).calls
    }

    pub fn follow(&mut self, line: &str) {
        if let Some(call) = call(line).or_else(|| self.boxed_call(line)) {
            // Both ends of a deep stack say more than its middle.
            if self.calls.len() == MAX_CALLS {
                self.calls.remove(MAX_CALLS / 2);
            }
            self.calls.push(call);
            self.gap_lines = 0;
        } else if self.gap_lines == MAX_GAP_LINES || is_boundary(line) {
            *self = Self::default();
        } else {
            self.gap_lines += 1;
            // An older IPython gives the line only by an arrow in the source.
            if let Some(call) = self.calls.last_mut().filter(|call| call.line == 0) {
                let arrow = line.trim_start_matches([' ', '"']).trim_start_matches('-').strip_prefix("> ");
                call.line = arrow.and_then(split_number).map_or(0, |(number, _)| number);
            }
        }
    }

    /// `│ file.py:7 in main │`, perhaps over several lines. Rich indents the source, or marks it.
    fn boxed_call(&mut self, line: &str) -> Option<Call> {
        let start = std::mem::take(&mut self.wrapped);
        let inner = line.split_once("│ ")?.1.trim_end().strip_suffix('│')?;
        let text = start + Some(inner).filter(|it| !it.starts_with([' ', '❱', '╭', '│', '╰']))?.trim_end();
        let call = text.rsplit_once(':').and_then(|(file, rest)| {
            let (line, rest) = split_number(rest)?;
            Call::new(file, line, rest.trim_start().strip_prefix("in").filter(|name| !name.is_empty())?)
        });
        if call.is_none() {
            self.wrapped = clipped(&text).to_owned();
        }
        call
    }
}

/// Whether a new traceback starts, or this one ends in another error. That of a replica or a worker goes on from the
/// traceback that caught it.
fn is_boundary(line: &str) -> bool {
    if line.contains("Traceback (most") {
        return !line.contains("Original Traceback");
    }
    let error = ["Error: ", "Exception: ", "KeyboardInterrupt"].iter().find_map(|name| line.split_once(name));
    error.is_some_and(|(head, rest)| {
        let is_source = ["except ", "raise ", "# ", "(\"", "('", "f\""].iter().any(|sign| head.contains(sign));
        let goes_on = head.ends_with("OutOfMemory") || rest.starts_with("Caught ") || rest.contains("TorchScript");
        !is_source && !goes_on
    })
}

fn call(line: &str) -> Option<Call> {
    // File "train.py", line 7, in main
    if let Some((_, rest)) = line.rsplit_once("File \"") {
        let (file, rest) = rest.split_once("\", line ")?;
        let (number, rest) = split_number(rest)?;
        return Call::new(file, number, rest.strip_prefix(", in ").unwrap_or(""));
    }
    // A saved notebook has each line in quotes.
    let line = line.trim_matches([' ', '"']);
    // Cell In[3], line 7, in main(batch)
    if let Some(rest) = ["Cell In[", "Cell In [", "Input In ["].iter().find_map(|start| line.strip_prefix(start)) {
        let (count, rest) = split_number(rest)?;
        let number = rest.strip_prefix("], line ").and_then(split_number).map_or(0, |(number, _)| number);
        let function = rest.split_once(", in ").map_or("", |(_, function)| function);
        return Call::new(&format!("<ipython-input-{count}-cell>"), number, function);
    }
    // File ~/model.py:40, in Net.forward(self, x), and pytest's model.py:40: in forward
    let parts = line.strip_prefix("File ").map(|rest| rest.split_once(", in ").unwrap_or((rest, "")));
    if let Some((place, function)) = parts.or_else(|| line.split_once(": in ").filter(|(it, _)| !it.contains(' '))) {
        let (file, number) = place.rsplit_once(':')?;
        return Call::new(file, number.parse().ok()?, function);
    }
    // /content/model.py in forward(self, x), whose path is a link when it is copied from Colab.
    let (file, function) = line.split_once(" in ")?;
    let file = file.strip_prefix('[').and_then(|link| link.split_once("](")).map_or(file, |(file, _)| file);
    let is_file = file.ends_with(".py") && !file.contains(' ') || file.starts_with("<ipython-input-");
    let is_function = function.ends_with(')') || function == "<module>";
    if is_file && is_function { Call::new(file, 0, function) } else { None }
}

impl Call {
    fn new(file: &str, line: u32, function: &str) -> Option<Self> {
        // IPython adds the class and the arguments, and a progress bar may run into the name.
        let name = function.trim_start().split(['(', ' ', '"']).next()?.rsplit('.').next()?;
        let name = if name.starts_with("<cell") { "<module>" } else { name };
        (!file.is_empty()).then(|| Self { file: clipped(file).to_owned(), line, function: clipped(name).to_owned() })
    }
}
