//! Holds 256 MiB of a device until standard input closes, so that you can see them in `highwater info` or
//! `nvidia-smi`. It prints how far its own available figure fell.
//!
//! Takes a device's name, such as `vulkan:1`. The default is the first CUDA device.

use std::error::Error;
use std::io;

use highwater::{Buffer, Device};

const BYTES: u64 = 256 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let dev = highwater::device(&std::env::args().nth(1).unwrap_or("cuda".into()))?;
    let available =
        || Ok::<_, Box<dyn Error>>(dev.memory()?.available_bytes.ok_or("no route knows what is available")?);

    // The first buffer also pays for the context, and for whatever the driver loads in order to fill it.
    let _first = resident(&dev, 4 << 20)?;
    let before = available()?;
    let _held = resident(&dev, BYTES)?;
    println!("{dev}: holding {BYTES} bytes, and available went from {before} to {}", available()?);

    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

/// OpenCL takes a buffer's memory only when the buffer is first used.
fn resident(dev: &Device, bytes: u64) -> highwater::Result<Buffer> {
    let mut buffer = dev.alloc(bytes)?;
    buffer.fill(0, bytes, 1)?;
    dev.sync()?;
    Ok(buffer)
}
