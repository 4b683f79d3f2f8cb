use highwater_core::{Array, DType, bf16, f16};

use crate::*;

#[test]
fn dtypes_parse_from_their_names() {
    let sizes: Vec<_> =
        DType::ALL.iter().map(|dtype| dtype.to_string().parse::<DType>().unwrap().item_size()).collect();
    assert_eq!(sizes, [1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8]);
    let message = "float33".parse::<DType>().unwrap_err().to_string();
    assert!(message.contains("float33") && message.contains("float32"), "{message}");
}

#[test]
fn a_shape_that_overflows_is_an_error() {
    let sim = Sim::new(GIB);
    let result = Array::empty(sim.device(), &[usize::MAX, usize::MAX, 4], DType::F32);
    assert!(matches!(result, Err(Error::ShapeOverflow { .. })));
    assert_eq!(sim.driver_calls(), 0);
}

#[test]
fn a_zero_in_the_shape_calls_no_driver() {
    let (sim, other) = (Sim::new(GIB), Sim::new(GIB));
    let array = Array::zeros(sim.device(), &[usize::MAX, 0, usize::MAX], DType::F64).unwrap();
    let copy = array.copy_to(&pool_on(&other, Backing::Pages)).unwrap();
    assert_eq!((copy.to_vec::<f64>().unwrap(), copy.shape()), (vec![], array.shape()));
    drop((array, copy));
    assert_eq!((sim.driver_calls(), other.driver_calls()), (0, 0));
}

#[test]
fn a_wrong_dtype_or_length_changes_nothing() {
    let sim = Sim::new(GIB);
    let mut array = Array::from_slice(sim.device(), &[2], &[1i32, 2]).unwrap();
    let before = sim.device().stats();
    assert!(matches!(array.write(&[1f32, 2.0]), Err(Error::DTypeMismatch { .. })));
    assert!(matches!(array.write(&[7i32]), Err(Error::LengthMismatch { expected: 2, found: 1, .. })));
    assert!(matches!(array.to_f32_vec(), Err(Error::DTypeMismatch { .. })));
    assert!(matches!(Array::from_slice(sim.device(), &[3], &[1u8]), Err(Error::LengthMismatch { .. })));
    assert_eq!((array.to_vec::<i32>().unwrap(), sim.device().stats()), (vec![1, 2], before));
}

#[test]
fn any_byte_but_zero_reads_as_true() {
    let mut buffer = Sim::new(GIB).device().alloc(3).unwrap();
    buffer.write(0, &[0, 1, 200]).unwrap();
    assert_eq!(Array::from_buffer(buffer, &[3], DType::Bool).unwrap().to_vec::<bool>().unwrap(), [false, true, true]);
}

#[test]
fn floats_narrow_and_widen_on_the_host() {
    let sim = Sim::new(GIB);
    let values = [1.0, 1.001, 70_000.0];
    let half = Array::from_f32(sim.device(), &[3], &values, DType::F16).unwrap();
    assert_eq!(half.to_vec::<f16>().unwrap().iter().map(|x| x.to_bits()).collect::<Vec<_>>(), [0x3c00, 0x3c01, 0x7c00]);
    let brain = Array::from_f32(sim.device(), &[3], &values, DType::BF16).unwrap();
    assert_eq!(brain.to_vec::<bf16>().unwrap()[0].to_bits(), 0x3f80);
    assert_eq!(brain.to_f32_vec().unwrap(), [1.0, 1.0, 70_144.0]);
    assert!(Array::from_f32(sim.device(), &[3], &values, DType::I32).is_err());
}

#[test]
fn zeros_clears_reused_memory() {
    let pool = pool_on(&Sim::new(GIB), Backing::Blocks);
    drop(Array::from_slice(&pool, &[4], &[9u32; 4]).unwrap());
    assert_eq!(Array::zeros(&pool, &[4], DType::U32).unwrap().to_vec::<u32>().unwrap(), [0; 4]);
}
