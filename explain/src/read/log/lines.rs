//! A log's lines, as their program wrote them, and who wrote each.

use std::io::{self, BufRead, BufReader, Read};

/// A longer line is read in pieces.
const MAX_LINE_BYTES: u64 = 1 << 20;
/// How far into a line a launcher's prefix may reach.
const MAX_PREFIX_BYTES: usize = 160;

/// Gives `take` each line, without colours. A progress bar's every state is a line.
pub fn each(input: &mut dyn Read, mut take: impl FnMut(&str)) -> io::Result<()> {
    let (mut input, mut bytes) = (BufReader::with_capacity(1 << 16, input), Vec::new());
    while (&mut input).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes)? > 0 {
        let mut text = str::from_utf8(&bytes).map_or_else(|_| String::from_utf8_lossy(&bytes), Into::into);
        // Text that is copied from a web page has spaces that do not break.
        if text.contains('\u{a0}') {
            text = text.replace('\u{a0}', " ").into();
        }
        if is_quoted(&text) {
            text = unquoted(&text).into();
        }
        for line in text.lines().flat_map(|line| line.split('\r')) {
            if line.contains('\x1b') { take(&anstream::adapter::strip_str(line).to_string()) } else { take(line) }
        }
        bytes.clear();
    }
    Ok(())
}

/// Whether it has lines within a string of JSON or Python, as do structured logs and notebooks. A Windows path has `\n` too.
fn is_quoted(line: &str) -> bool {
    line.contains('\\') && [r#"\n""#, r"\n  ", r"|\n|", r"\u001b", r#"File \""#].iter().any(|sign| line.contains(sign))
}

fn unquoted(line: &str) -> String {
    let escapes =
        [(r"\n", "\n"), (r"\r", "\r"), (r#"\""#, "\""), (r"\u001b", "\x1b"), (r"\u003c", "<"), (r"\u003e", ">")];
    let plain = |part: &str| escapes.iter().fold(part.to_owned(), |part, (escape, plain)| part.replace(escape, plain));
    Vec::from_iter(line.split(r"\\").map(plain)).join("\\")
}

/// The process that wrote a line, which is empty if it is not marked, and what follows the mark.
pub fn split_speaker(line: &str) -> (&str, &str) {
    let prefix = &line[..line.floor_char_boundary(MAX_PREFIX_BYTES)];
    // Those of Ray and vLLM, PyTorch, torchrun's `--tee`, and mpirun.
    let marks = [("pid=", ")"), ("pid=", ", ip="), ("[rank", "]"), ("[default", "]"), ("[1,", "]<std")];
    let marked = marks.iter().find_map(|(open, close)| {
        let start = prefix.find(open)?;
        let end = after_digits(prefix, start + open.len())?;
        prefix[end..].starts_with(close).then(|| (start, end, end + close.len()))
    });
    // That of `srun --label`.
    let labelled = || {
        let start = prefix.len() - prefix.trim_start().len();
        after_digits(prefix, start).filter(|&end| prefix[end..].starts_with(": ")).map(|end| (start, end, end))
    };
    match marked.or_else(labelled) {
        Some((start, end, rest)) => (&line[start..end], line[rest..].trim_start_matches(':')),
        None => ("", line),
    }
}

fn after_digits(text: &str, start: usize) -> Option<usize> {
    let count = text[start..].bytes().take_while(u8::is_ascii_digit).count();
    (count > 0).then_some(start + count)
}

/// The number at the start of `text`, and the rest.
pub fn split_number(text: &str) -> Option<(u32, &str)> {
    let (digits, rest) = text.split_at(after_digits(text, 0)?);
    Some((digits.parse().ok()?, rest))
}
