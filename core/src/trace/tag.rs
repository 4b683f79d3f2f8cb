//! Keeping a tag mere text in a CSV cell.
//!
//! A tag that a spreadsheet would run or a terminal obey gets a leading `'`. In such a cell alone,
//! control characters and backslashes are spelled `\u{1b}`.

pub fn encode(tag: &str) -> String {
    let is_risky_start = |c: char| "=+-@'".contains(c) || c.is_whitespace();
    if !tag.starts_with(is_risky_start) && !tag.contains(char::is_control) {
        return tag.to_owned();
    }
    let mut cell = "'".to_owned();
    for c in tag.chars() {
        if c.is_control() || c == '\\' { cell.extend(c.escape_unicode()) } else { cell.push(c) }
    }
    cell
}

pub fn decode(cell: &str) -> String {
    let Some(text) = cell.strip_prefix('\'') else { return cell.to_owned() };
    let mut pieces = text.split("\\u{");
    let mut tag = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let spelled = |(code, rest)| Some((char::from_u32(u32::from_str_radix(code, 16).ok()?)?, rest));
        match piece.split_once('}').and_then(spelled) {
            Some((c, rest)) => tag.extend([c].into_iter().chain(rest.chars())),
            None => tag.extend(["\\u{", piece]),
        }
    }
    tag
}
