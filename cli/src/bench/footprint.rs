//! The host memory that copies take, beyond the two ends.

use std::fs;

use anyhow::Result;
use highwater::{Buffer, Device};

/// Copies in each direction.
const REPEATS: u64 = 10;

pub struct Footprint {
    pub peer: Option<Device>,
    /// In each direction.
    pub copied_bytes: u64,
    /// How far the peak of resident memory rose over all the copies. Only Linux can reset that peak.
    pub extra_bytes: Option<u64>,
}

/// Copies `data` to the device and back, and the buffer to `peer` and back.
pub fn measure(device: &Device, peer: Option<&Device>, data: &mut [u8]) -> Result<Footprint> {
    let len = data.len() as u64;
    // Where a device's memory is the host's, it becomes resident as it is written.
    let resident = |device: &Device| -> Result<Buffer> {
        let mut buffer = device.alloc(len)?;
        buffer.fill(0, len, 1)?;
        device.sync()?;
        Ok(buffer)
    };
    let (mut buffer, mut other) = (resident(device)?, peer.map(resident).transpose()?);
    let before = reset_peak();
    for _ in 0..REPEATS {
        buffer.write(0, data)?;
        buffer.read(0, data)?;
        if let Some(other) = &mut other {
            other.copy_from(0, &buffer, 0, len)?;
            buffer.copy_from(0, other, 0, len)?;
        }
    }
    let extra_bytes = before.and_then(|before| Some(peak_bytes()?.saturating_sub(before)));
    Ok(Footprint { peer: peer.cloned(), copied_bytes: REPEATS * len, extra_bytes })
}

/// Lowers the peak to what is resident now, and gives that.
fn reset_peak() -> Option<u64> {
    (cfg!(target_os = "linux") && fs::write("/proc/self/clear_refs", "5").is_ok()).then(peak_bytes)?
}

fn peak_bytes() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let kib = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"))?;
    Some(kib.trim().parse::<u64>().ok()? << 10)
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::hint::black_box;

    use super::*;

    #[test]
    fn peak_shows_memory_that_came_and_went_since_the_reset() {
        drop(black_box(vec![1_u8; 256 << 20]));
        let before = reset_peak().unwrap();
        drop(black_box(vec![1_u8; 96 << 20]));
        assert!((64..192).contains(&((peak_bytes().unwrap() - before) >> 20)));
    }
}
