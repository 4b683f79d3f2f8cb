//! Arrays of every type go to the device and come back.

use std::fmt::Debug;

use highwater_core::{Array, DType, Device, Element, Error, Result, bf16, f16};

use crate::case::{Case, case};
use crate::data::{assert_fails, assert_filled, holding};

pub fn all() -> Vec<Case> {
    let mut cases = vec![
        create(|index| index % 3 == 0),
        create(|index| i8::MIN + index as i8),
        create(|index| i16::MIN + i16::from(index)),
        create(|index| i32::MIN + i32::from(index)),
        create(|index| i64::MIN + i64::from(index)),
        create(|index| u8::MAX - index),
        create(|index| u16::MAX - u16::from(index)),
        create(|index| u32::MAX - u32::from(index)),
        create(|index| u64::MAX - u64::from(index)),
        create(|index| f16::from_f32(f32::from(index) / 3.0)),
        create(|index| bf16::from_f32(f32::from(index) / 3.0)),
        create(|index| f32::from(index) / 3.0),
        create(|index| f64::from(index) / 3.0),
        case!(half_floats_are_rounded_on_the_host),
        case!(any_byte_but_zero_is_true),
        case!(wrong_dtype_or_length_changes_nothing),
    ];
    cases.extend(DType::ALL.iter().map(|&dtype| Case::new(format!("zeros::{dtype}"), move |dev| zeros(dev, dtype))));
    cases
}

fn create<T: Element + PartialEq + Debug>(element: fn(u8) -> T) -> Case {
    Case::new(format!("create::{}", T::DTYPE), move |dev| {
        let values: Vec<T> = (0..12).map(element).collect();
        let original = Array::from_slice(dev, &[3, 4], &values)?;
        let copy = original.copy_to(dev)?;
        for array in [original, copy] {
            assert_eq!((array.shape(), array.dtype(), array.device()), (&[3, 4][..], T::DTYPE, dev));
            assert_eq!(array.to_vec::<T>()?, values);
        }
        Ok(())
    })
}

fn zeros(dev: &Device, dtype: DType) -> Result<()> {
    let bytes = (35 * dtype.bits()).div_ceil(8);
    // Fresh memory is often zero already. Memory that was just freed is likely to come back dirty.
    drop(holding(dev, &vec![0xff; bytes])?);
    let array = Array::zeros(dev, &[5, 7], dtype)?;
    assert_eq!((array.len(), array.size_bytes()), (35, bytes as u64));
    assert_filled(array.buffer(), 0)
}

fn half_floats_are_rounded_on_the_host(dev: &Device) -> Result<()> {
    let values = [1.001, -2.5, 70_000.0];
    let rounded = |dtype| Array::from_f32(dev, &[3], &values, dtype)?.to_f32_vec();
    assert_eq!(rounded(DType::F16)?, [1.0 + 1.0 / 1024.0, -2.5, f32::INFINITY]);
    assert_eq!(rounded(DType::BF16)?, [1.0, -2.5, 70_144.0]);
    Ok(())
}

fn any_byte_but_zero_is_true(dev: &Device) -> Result<()> {
    let array = Array::from_buffer(holding(dev, &[0, 1, 2, 255])?, &[4], DType::Bool)?;
    assert_eq!(array.to_vec::<bool>()?, [false, true, true, true]);
    Ok(())
}

fn wrong_dtype_or_length_changes_nothing(dev: &Device) -> Result<()> {
    let mut array = Array::from_slice(dev, &[2], &[1i32, 2])?;
    assert_fails!(array.write(&[3.0f32, 4.0]), Error::DTypeMismatch { .. });
    assert_fails!(array.write(&[3i32]), Error::LengthMismatch { .. });
    assert_fails!(array.to_vec::<u32>(), Error::DTypeMismatch { .. });
    assert_eq!(array.to_vec::<i32>()?, [1, 2]);
    Ok(())
}
