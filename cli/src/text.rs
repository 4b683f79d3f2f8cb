//! Sizes and names, to and from the terminal.

use bytesize::ByteSize;

/// Parses `8GiB`, `500 MB` or plain bytes. A `value_parser` for clap.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = text.trim().parse::<ByteSize>();
    size.map(|size| size.as_u64()).map_err(|_| "write a size as 8GiB, 500 MB or plain bytes".to_owned())
}

/// A size in binary units, such as `1.5 GiB`.
pub fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}

/// `text` with its control characters spelled out, so that a terminal shows them and does not obey.
pub fn escaped(text: &str) -> String {
    let show = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(show).collect()
}

/// JSON that a terminal does not obey. `serde_json` leaves the control characters from DEL on as they are.
pub fn pretty_json(value: &serde_json::Value) -> String {
    let show = |c: char| if c.is_control() && c != '\n' { format!("\\u{:04x}", u32::from(c)) } else { c.to_string() };
    format!("{value:#}").chars().map(show).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_decimal_or_no_units() {
        let parsed = ["8GiB", "500 MB", "1.5 KiB", "4097"].map(parse_size);
        assert_eq!(parsed, [Ok(8 << 30), Ok(500_000_000), Ok(1536), Ok(4097)]);
        for bad in ["", "-1", "GiB", "8 gigs", "1,5 GiB"] {
            assert!(parse_size(bad).unwrap_err().contains("8GiB"), "{bad}");
        }
    }

    #[test]
    fn only_control_characters_are_escaped() {
        assert_eq!(escaped("\"é\" <b>\n\x1b[2J\u{9b}"), r#""é" <b>\n\u{1b}[2J\u{9b}"#);
    }
}
