//! Making JSON of a value whose strings are not escaped. Kineto writes the names of files and regions as they are.

/// Each may take a look at all the rest of the value, and a real event has one or two.
const MAX_MENDED_STRINGS: usize = 16;

/// The value at the start of `text` with its strings escaped, and its length in `text`. `None` if it does not end there.
pub fn mended(text: &[u8]) -> Option<(Vec<u8>, usize)> {
    let (mut json, mut open, mut at, mut is_key) = (Vec::new(), Vec::new(), 0, false);
    let mut mends_left = MAX_MENDED_STRINGS;
    loop {
        let byte = *text.get(at)?;
        match byte {
            b'"' => {
                let is_in_object = !is_key && open.last() != Some(&b'[');
                let (string, len) = string(&text[at..], &mut mends_left, |rest| {
                    if is_in_object { ends_field(rest) } else { ends_item(rest) }
                })?;
                serde_json::to_writer(&mut json, &string).ok()?;
                at += len;
            }
            _ => {
                json.push(byte);
                at += 1;
            }
        }
        match byte {
            b'{' | b'[' => open.push(byte),
            b'}' | b']' => _ = open.pop(),
            _ => {}
        }
        if !byte.is_ascii_whitespace() {
            is_key = matches!(byte, b'{' | b',') && open.last() == Some(&b'{');
            if open.is_empty() {
                return Some((json, at));
            }
        }
    }
}

/// The string at the start of `text`, and its length there. It runs to the first quote after which the value `goes_on`.
fn string(text: &[u8], mends_left: &mut usize, goes_on: impl Fn(&[u8]) -> bool) -> Option<(String, usize)> {
    let mut sound = serde_json::Deserializer::from_slice(text).into_iter::<String>();
    if let Some(Ok(string)) = sound.next()
        && goes_on(&text[sound.byte_offset()..])
    {
        return Some((string, sound.byte_offset()));
    }
    *mends_left = mends_left.checked_sub(1)?;
    let end = (1..text.len()).find(|&at| text[at] == b'"' && goes_on(&text[at + 1..]))?;
    Some((String::from_utf8_lossy(&text[1..end]).into_owned(), end + 1))
}

/// Whether the object ends here, or has another key.
fn ends_field(rest: &[u8]) -> bool {
    const MAX_KEY_BYTES: usize = 128;
    match rest.trim_ascii_start() {
        [b'}', rest @ ..] => matches!(rest.trim_ascii_start(), [] | [b',' | b'}' | b']', ..]),
        [b',', rest @ ..] => rest.trim_ascii_start().strip_prefix(b"\"").is_some_and(|key| {
            let end = key.iter().take(MAX_KEY_BYTES).position(|&byte| byte == b'"');
            end.is_some_and(|end| key[end + 1..].trim_ascii_start().starts_with(b":"))
        }),
        _ => false,
    }
}

/// The same for a key, or an item of a list.
fn ends_item(rest: &[u8]) -> bool {
    matches!(rest.trim_ascii_start(), [b':' | b',' | b']', ..])
}

/// Where a path's backslashes are bare, as in `src\net.py(7): forward`, they may have passed for escapes.
#[cold]
#[inline(never)]
pub fn with_backslashes(text: &str) -> String {
    let escapes = [('\n', r"\n"), ('\t', r"\t"), ('\r', r"\r"), ('\x08', r"\b"), ('\x0c', r"\f")];
    let escapes = escapes.iter().filter(|(c, _)| text.contains(*c) && text.contains(".py("));
    escapes.fold(text.to_owned(), |text, (c, spelled)| text.replace(*c, spelled))
}
