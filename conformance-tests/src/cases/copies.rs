//! Copies and fills touch exactly the bytes that they name.

use highwater_core::{Array, DType, Device, Error, Result};

use crate::case::{Case, case};
use crate::data::{MIB, assert_fails, assert_holds, assert_same, holding, pattern};

const LEN: u64 = 1031;

/// Offsets and lengths with every remainder of 4, since some drivers work in words, and both ends.
fn ranges() -> impl Iterator<Item = (usize, usize)> {
    let small = (0..5).flat_map(|offset| [1, 2, 3, 4, 5, 258].map(|len| (offset, len)));
    small.chain([(256, 512), (LEN as usize - 1, 1), (7, LEN as usize - 7), (0, LEN as usize)])
}

pub fn all() -> Vec<Case> {
    vec![
        case!(writes_keep_to_their_offsets),
        case!(reads_keep_to_their_offsets),
        case!(copies_keep_to_their_offsets),
        case!(fills_keep_to_their_offsets),
        case!(large_copies_keep_to_odd_offsets),
        case!(out_of_range_changes_nothing),
        case!(zero_sizes_call_no_driver).alone(),
    ]
}

fn writes_keep_to_their_offsets(dev: &Device) -> Result<()> {
    let mut model = pattern(0, LEN);
    let mut buffer = holding(dev, &model)?;
    for (seed, (offset, len)) in (1..).zip(ranges()) {
        let data = pattern(seed, len as u64);
        buffer.write(offset as u64, &data)?;
        model[offset..][..len].copy_from_slice(&data);
        assert_holds(&buffer, &model)?;
    }
    Ok(())
}

fn reads_keep_to_their_offsets(dev: &Device) -> Result<()> {
    let model = pattern(0, LEN);
    let buffer = holding(dev, &model)?;
    for (offset, len) in ranges() {
        let mut found = vec![0xaa; len + 2];
        buffer.read(offset as u64, &mut found[1..=len])?;
        assert_same(&found, &[&[0xaa], &model[offset..][..len], &[0xaa]].concat());
    }
    Ok(())
}

fn copies_keep_to_their_offsets(dev: &Device) -> Result<()> {
    let (mut model, source) = (pattern(0, LEN), pattern(1, 2 * LEN));
    let (mut dst, src) = (holding(dev, &model)?, holding(dev, &source)?);
    for (from, (to, len)) in (0..).step_by(7).zip(ranges()) {
        dst.copy_from(to as u64, &src, from as u64, len as u64)?;
        model[to..][..len].copy_from_slice(&source[from..][..len]);
        assert_holds(&dst, &model)?;
    }
    assert_holds(&src, &source)
}

fn fills_keep_to_their_offsets(dev: &Device) -> Result<()> {
    let mut model = pattern(0, LEN);
    let mut buffer = holding(dev, &model)?;
    for (byte, (offset, len)) in (120..).zip(ranges()) {
        buffer.fill(offset as u64, len as u64, byte)?;
        model[offset..][..len].fill(byte);
        assert_holds(&buffer, &model)?;
    }
    Ok(())
}

/// Large enough to be staged in several chunks, the last of them short.
fn large_copies_keep_to_odd_offsets(dev: &Device) -> Result<()> {
    let data = pattern(2, 37 * MIB + 11);
    let mut buffer = dev.alloc(data.len() as u64 + 8)?;
    // Still queued when the write begins, which must land after it.
    buffer.fill(0, buffer.len(), 9)?;
    buffer.write(3, &data)?;
    let mut found = vec![0; data.len() + 4];
    buffer.read(1, &mut found)?;
    assert_same(&found, &[&[9, 9], &data[..], &[9, 9]].concat());
    Ok(())
}

fn out_of_range_changes_nothing(dev: &Device) -> Result<()> {
    let model = pattern(0, 100);
    let (mut buffer, mut larger) = (holding(dev, &model)?, holding(dev, &[7; 200])?);
    for (offset, len) in [(0, 101), (99, 2), (100, 1), (101, 0), (u64::MAX, 2)] {
        let mut host = vec![1; len as usize];
        assert_fails!(buffer.write(offset, &host), Error::OutOfRange { .. });
        assert_fails!(buffer.read(offset, &mut host), Error::OutOfRange { .. });
        assert_fails!(buffer.fill(offset, len, 0), Error::OutOfRange { .. });
        assert_fails!(buffer.copy_from(offset, &larger, 0, len), Error::OutOfRange { .. });
        assert_fails!(larger.copy_from(0, &buffer, offset, len), Error::OutOfRange { .. });
        assert!(host.iter().all(|&byte| byte == 1), "a failed read wrote to its slice");
    }
    assert_holds(&buffer, &model)?;
    assert_holds(&larger, &[7; 200])
}

fn zero_sizes_call_no_driver(dev: &Device) -> Result<()> {
    let mut full = holding(dev, &[1, 2])?;
    let before = dev.stats();
    let mut empty = dev.alloc(0)?;
    empty.write(0, &[])?;
    empty.fill(0, 0, 1)?;
    empty.copy_from(0, &full, 2, 0)?;
    full.copy_from(2, &empty, 0, 0)?;
    let copy = Array::zeros(dev, &[3, 0, usize::MAX], DType::F32)?.copy_to(dev)?;
    assert_eq!((copy.shape(), copy.to_vec::<f32>()?), (&[3, 0, usize::MAX][..], vec![]));
    drop((empty, copy));
    assert_eq!(dev.stats(), before);
    assert_holds(&full, &[1, 2])
}

/// A copy to another device takes what was queued on the source, and keeps to its offsets.
pub fn copy_to(other: &Device) -> Case {
    let other = other.clone();
    Case::new(format!("copy_to::{}", other.id().replace(':', "_")), move |dev| {
        let mut source = pattern(3, MIB + 13);
        let mut src = holding(&dev.create_stream()?, &source)?;
        let mut dst = other.alloc(MIB + 8)?;
        dst.fill(0, dst.len(), 9)?;
        src.fill(100, 50, 0x5a)?;
        source[100..150].fill(0x5a);
        dst.copy_from(3, &src, 5, MIB + 1)?;
        // The copy has finished, so the source is free to change.
        src.fill(0, src.len(), 0)?;
        src.stream().sync()?;
        assert_holds(&dst, &[&[9; 3], &source[5..][..=MIB as usize], &[9; 4]].concat())?;

        let copy = Array::from_slice(dev, &[2, 1], &[1.5f32, -2.0])?.copy_to(&other)?;
        assert_eq!((copy.device(), copy.shape(), copy.to_vec::<f32>()?), (&other, &[2, 1][..], vec![1.5, -2.0]));
        assert_fails!(src.stream().fill(&mut dst, 0, 1, 0), Error::WrongDevice { .. });
        Ok(())
    })
}
