//! Sizes and users' names in sentences.

const MAX_NAME_CHARS: usize = 120;

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).display().iec().to_string()
}

/// For a limit, which must do as it is printed.
pub fn size_rounded_up(bytes: u64) -> String {
    let unit = 1u128 << (bytes.max(1).ilog2() / 10 * 10);
    size(((10 * u128::from(bytes)).div_ceil(unit) * unit / 10).try_into().unwrap_or(u64::MAX))
}

/// A text from a file, with nothing in it that a terminal obeys or that reorders a line.
pub fn plain(text: &str) -> String {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// The same for a name, of bounded length.
pub fn shown(name: &str) -> String {
    name.char_indices().nth(MAX_NAME_CHARS).map_or_else(|| plain(name), |(end, _)| plain(&name[..end]) + "…")
}

/// In its largest unit that gives two or more.
pub fn duration(seconds: f64) -> String {
    let units = [(86_400.0, "day"), (3600.0, "hour"), (60.0, "minute")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2.0 * length).unwrap_or((1.0, "second"));
    counted((seconds / length).round().max(1.0) as usize, unit)
}

/// A share in whole percent, which says neither 0 nor 100 unless it is so.
pub fn percent(part: u64, whole: u64) -> String {
    match (part as f64 * 100.0 / whole.max(1) as f64).round() as u64 {
        0 if part > 0 => "<1%".to_owned(),
        100 if part < whole => "99%".to_owned(),
        share => format!("{share}%"),
    }
}

pub fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// To two figures, for a forecast.
pub fn roughly(count: u64, noun: &str) -> String {
    let unit = 10u64.pow(count.max(10).ilog10() - 1);
    match count / unit * unit {
        count @ 1_000_000.. => format!("{} million {noun}s", count as f64 / 1e6),
        count @ 1000.. => format!("{},{:03} {noun}s", count / 1000, count % 1000),
        count => counted(count as usize, noun),
    }
}

/// `a, b and c`.
pub fn listed(items: &[String]) -> String {
    match items {
        [most @ .., last] if !most.is_empty() => format!("{} and {last}", most.join(", ")),
        _ => items.concat(),
    }
}

/// Hardly a path is longer, and the work and the copies for each name stay small.
pub fn clipped(name: &str) -> &str {
    &name[..name.floor_char_boundary(1024)]
}
