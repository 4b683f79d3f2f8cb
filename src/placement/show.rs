//! A placement in words.

use std::fmt;
use std::ops::Range;

use bytesize::ByteSize;
use highwater_core::{Cause, Fit};

use super::{Notes, Placement, Share};

/// `layer 3`, `layers 3 to 7` or `no layer`.
fn named(layers: &Range<usize>) -> String {
    match layers.len() {
        0 => "no layer".to_owned(),
        1 => format!("layer {}", layers.start),
        _ => format!("layers {} to {}", layers.start, layers.end - 1),
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Share { device, layers, taken_bytes, context_bytes } in &self.shares {
            write!(f, "{device} gets {}", named(layers))?;
            match (*taken_bytes, *context_bytes) {
                (Some(0), _) => writeln!(f, "."),
                (Some(bytes), 0) => writeln!(f, ", and takes {} in all.", ByteSize(bytes)),
                (Some(bytes), context) => {
                    writeln!(
                        f,
                        ", and takes {} in all, with up to {} for its context.",
                        ByteSize(bytes),
                        ByteSize(context)
                    )
                }
                (None, _) => writeln!(f, ": nothing says how much memory it has available, so give it `at_most`."),
            }?;
        }
        if !self.unplaced.is_empty() {
            write!(f, "There is no place for {}. ", named(&self.unplaced))?;
        }
        let (shortfall_bytes, cause, device) = match (self.fit, &self.short) {
            (Fit::No { shortfall_bytes, cause, .. }, Some(device)) => (shortfall_bytes, cause, device),
            (Fit::Yes, _) => return f.write_str("It fits."),
            _ if self.shares.iter().any(|share| share.taken_bytes.is_none()) => {
                return f.write_str("Whether it fits is unknown.");
            }
            _ => {
                return f
                    .write_str("Whether it fits is unknown, since a target is paused, cannot be read or is changing.");
            }
        };
        let (missing, Notes { is_past_at_most, is_past_limit, device_lacks_bytes, context_bytes, headroom_bytes }) =
            (ByteSize(shortfall_bytes), self.notes);
        f.write_str("It does not fit: ")?;
        match cause {
            Cause::TooLarge => return write!(f, "buffers pass the size cap of {device} by {missing}, so split them."),
            Cause::TooManyAllocations => {
                return write!(f, "{device} allows too few allocations for {missing} of them, so use a pool.");
            }
            _ if is_past_at_most => write!(f, "{device} needs {missing} more than `at_most` allows"),
            _ if is_past_limit => write!(f, "the pool on {device} needs a limit that is at least {missing} higher"),
            _ => write!(f, "at least {missing} is missing on {device}"),
        }?;
        let is_device_short = device_lacks_bytes > 0;
        if is_device_short && (is_past_at_most || is_past_limit) {
            write!(f, ", and the device itself lacks {}", ByteSize(device_lacks_bytes))?;
        }
        if context_bytes > 0 && (is_device_short || is_past_at_most) {
            write!(f, ", with up to {} for its context", ByteSize(context_bytes))?;
        }
        if headroom_bytes > 0 && is_device_short {
            write!(f, ", after {} of headroom", ByteSize(headroom_bytes))?;
        }
        f.write_str(".")
    }
}
