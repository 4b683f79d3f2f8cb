use highwater_core::{Array, DType, bf16, f16};

use crate::*;

#[test]
fn dtypes_parse_from_their_names() {
    let sizes: Vec<_> =
        DType::ALL.iter().map(|dtype| dtype.to_string().parse::<DType>().unwrap().item_size()).collect();
    assert_eq!(sizes, [1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 1, 1, 1, 1, 1, 1, 1, 1]);
    let message = "float33".parse::<DType>().unwrap_err().to_string();
    assert!(message.contains("float33") && message.contains("float32"), "{message}");
}

#[test]
fn a_tensor_of_the_safetensors_crate_loads_by_its_own_name_and_shape() {
    use safetensors::Dtype::*;
    let sim = Sim::new(GIB);
    let integers = [BOOL, U8, I8, U16, I16, U32, I32, U64, I64];
    let floats = [F4, F8_E4M3, F8_E5M2, F8_E4M3FNUZ, F8_E5M2FNUZ, F8_E8M0, F16, BF16, F32, F64];
    for theirs in integers.into_iter().chain(floats) {
        let bytes: Vec<u8> = (1..).take(6 * theirs.bitsize() / 8).collect();
        let view = safetensors::tensor::TensorView::new(theirs, vec![3, 2], &bytes).unwrap();
        let ours: DType = theirs.to_string().parse().unwrap();
        assert_eq!((ours.bits(), ours.safetensors_name()), (theirs.bitsize(), Some(&*theirs.to_string())));
        let mut array = Array::empty(sim.device(), view.shape(), ours).unwrap();
        array.buffer_mut().write(0, view.data()).unwrap();
        assert_eq!((array.len(), array.buffer().to_vec().unwrap()), (6, bytes));
    }
    for theirs in [F6_E2M3, F6_E3M2, C64] {
        assert!(matches!(theirs.to_string().parse::<DType>(), Err(Error::UnknownDType { .. })));
    }
}

fn widened(dtype: DType, len: usize, bytes: &[u8]) -> String {
    let mut array = Array::empty(Sim::new(GIB).device(), &[len], dtype).unwrap();
    array.buffer_mut().write(0, bytes).unwrap();
    format!("{:?}", array.to_f32_vec().unwrap())
}

#[test]
fn each_8_bit_float_has_its_own_range_and_nan() {
    let of = |dtype| widened(dtype, 6, &[0x01, 0x40, 0x7c, 0x7f, 0x80, 0xfe]);
    assert_eq!(of(DType::F8E4M3), "[0.001953125, 2.0, 384.0, NaN, -0.0, -448.0]");
    assert_eq!(of(DType::F8E5M2), "[1.5258789e-5, 2.0, inf, NaN, -0.0, NaN]");
    assert_eq!(of(DType::F8E4M3Fnuz), "[0.0009765625, 1.0, 192.0, 240.0, NaN, -224.0]");
    assert_eq!(of(DType::F8E5M2Fnuz), "[7.6293945e-6, 1.0, 32768.0, 57344.0, NaN, -49152.0]");
    assert_eq!(widened(DType::F8E8M0, 4, &[0, 127, 130, 255]), "[5.877472e-39, 1.0, 8.0, NaN]");
}

#[test]
fn packed_elements_start_in_the_low_bits_and_may_be_odd_in_number() {
    let of = |dtype| widened(dtype, 3, &[0xf1, 0x78]);
    assert_eq!(of(DType::U4), "[1.0, 15.0, 8.0]");
    assert_eq!(of(DType::I4), "[1.0, -1.0, -8.0]");
    assert_eq!(of(DType::F4E2M1), "[0.5, -6.0, -0.0]");
    let one_byte_each = Sim::new(GIB).device().alloc(3).unwrap();
    let refused = Array::from_buffer(one_byte_each, &[3], DType::I4);
    assert!(matches!(refused, Err(Error::LengthMismatch { expected: 2, found: 3, .. })));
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
