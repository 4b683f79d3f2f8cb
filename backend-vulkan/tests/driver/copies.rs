//! Copies and fills, at the sizes where this backend changes its way.

use highwater_core::{Device, Pool};

const MIB: usize = 1 << 20;

/// Bytes whose period divides no chunk.
pub fn pattern(len: usize, seed: usize) -> Vec<u8> {
    let period = Vec::from_iter((0..251).map(|index| (index + seed) as u8));
    let mut bytes = period.repeat(len.div_ceil(period.len()));
    bytes.truncate(len);
    bytes
}

pub fn slices_cross_chunk_edges_at_odd_offsets(device: Device) {
    let mut expected = vec![0; 10 * MIB];
    let mut buffer = device.alloc(expected.len() as u64).unwrap();
    buffer.fill(0, buffer.len(), 0).unwrap();
    let lens = [MIB, 2 * MIB, 3 * MIB, 4 * MIB, 9 * MIB].into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]);
    for (offset, len) in lens.enumerate() {
        let (bytes, mut back) = (pattern(len, offset), vec![0; len]);
        buffer.write(offset as u64, &bytes).unwrap();
        expected[offset..][..len].copy_from_slice(&bytes);
        buffer.read(offset as u64, &mut back).unwrap();
        assert!(back == bytes && buffer.to_vec().unwrap() == expected, "{len} at {offset}");
    }
}

pub fn fills_reach_every_offset_and_length(device: Device) {
    let mut expected = pattern(24, 0);
    let mut buffer = device.alloc(24).unwrap();
    buffer.write(0, &expected).unwrap();
    let ranges = (0..8).flat_map(|offset| (1..=13).map(move |len| (offset, len)));
    for ((offset, len), byte) in ranges.zip((0..=255).rev()) {
        buffer.fill(offset as u64, len as u64, byte).unwrap();
        expected[offset..][..len].fill(byte);
        assert_eq!(buffer.to_vec().unwrap(), expected, "{len} at {offset}");
    }
}

pub fn queued_work_outnumbers_the_command_buffers(device: Device) {
    let expected = pattern(1000, 0);
    let mut buffer = device.alloc(1000).unwrap();
    (0..).zip(&expected).for_each(|(offset, byte)| buffer.fill(offset, 1, *byte).unwrap());
    assert_eq!(buffer.to_vec().unwrap(), expected);
}

pub fn pinned_buffers_make_a_round_trip_at_offsets(device: Device) {
    let (pool, bytes) = (Pool::builder(&device).build().unwrap(), pattern(1001, 0));
    let [_first, mut up, down] = [1001; 3].map(|len| pool.alloc_pinned(len).unwrap());
    let [_first, mut buffer] = [1004; 2].map(|len| pool.alloc(len).unwrap());
    up.copy_from_slice(&bytes);
    let upload = pool.stream().upload(up, &mut buffer, 3).unwrap();
    let download = pool.stream().download(&buffer, 3, down).unwrap();
    assert_eq!(*download.wait().unwrap(), *bytes);
    assert!(upload.is_done().unwrap());
    assert_eq!(buffer.to_vec().unwrap()[3..], bytes);
}

pub fn threads_share_the_staging_memory(device: Device) {
    let round_trips = |thread: usize| {
        let stream = device.create_stream().unwrap();
        let mut buffer = device.alloc(3 * MIB as u64).unwrap();
        for round in 0..8 {
            let (bytes, mut back) = (pattern(3 * MIB, 8 * thread + round), vec![0; 3 * MIB]);
            stream.write(&mut buffer, 0, &bytes).unwrap();
            stream.read(&buffer, 0, &mut back).unwrap();
            assert!(back == bytes, "thread {thread}, round {round}");
        }
    };
    std::thread::scope(|scope| (0..4).for_each(|thread| drop(scope.spawn(move || round_trips(thread)))));
}
