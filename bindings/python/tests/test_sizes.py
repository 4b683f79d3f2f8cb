import numpy as np
import pytest
from support import MIB

import highwater


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (5 << 30, 5 << 30),
        (np.int64(5 << 30), 5 << 30),
        (1, 1),
        (24e9, 24_000_000_000),
        (0.9 * 1001, 900),
        (np.float32(4096.5), 4096),
        (0.0, None),  # A total of 0 is unknown.
        ("20GiB", 20 << 30),
        (" 1.5 GB ", 1_500_000_000),
        ("512M", 512_000_000),
        ("4097", 4097),
    ],
)
def test_a_size_is_an_integer_a_float_or_a_text(size, expected):
    assert highwater.Sim(size).device.total_global_memory == expected


@pytest.mark.parametrize(
    ("size", "error", "words"),
    [
        (0.9, ValueError, "limit_fraction=0.9"),
        (1.0, ValueError, "limit_fraction=1.0"),
        (float("nan"), ValueError, "NaN"),
        (float("inf"), OverflowError, "not a size"),
        (2.0**64, OverflowError, "not a size"),
        (-0.5, OverflowError, "not a size"),
        (-1, OverflowError, "negative"),
        ("-1GiB", ValueError, "8GiB"),
        ("90%", ValueError, "8GiB"),
        ("0.9", ValueError, "8GiB"),
        ("", ValueError, "8GiB"),
        ([1], TypeError, "not list"),
    ],
)
def test_what_is_no_size_is_refused(size, error, words):
    with pytest.raises(error, match=words):
        highwater.Pool("cpu", limit=size)


def test_pools_and_the_simulator_take_any_size():
    sim = highwater.Sim("1GiB", max_allocation_bytes="512MiB")
    sim.set_others_bytes("24MiB")
    assert (sim.device.memory().available_bytes, sim.device.max_allocation_bytes) == (1000 * MIB, 512 * MIB)
    pool = highwater.Pool(sim.device, limit=1e9, backing="blocks", unit_bytes="8MiB")
    pool.set_limit("64MiB")
    assert pool.how_many_fit(["16MiB"], [8.0 * MIB], headroom_bytes="8MiB") == pool.how_many_fit(
        [16 * MIB], [8 * MIB], 8 * MIB
    )
    pool.reserve("16MiB")
    stats = pool.memory_stats()
    assert (stats["limit_bytes"], stats["idle_bytes"]) == (64 * MIB, 16 * MIB)
    assert stats["common"]["block_unit_bytes"] == 8 * MIB


def test_buffers_take_any_size():
    buffer = highwater.Pool("cpu").growable("8MiB")
    buffer.resize("1KiB")
    buffer.commit("1KiB", 2e3)
    buffer.release(0, "1KiB")
    buffer.write("1KiB", b"tide")
    assert (buffer.max_bytes, buffer.nbytes) == (8 * MIB, 3024)
    assert buffer.view(4, "uint8", "1KiB").numpy().tobytes() == b"tide"


def test_one_size_may_stand_for_a_list(sim):
    for asked in (sim.device, highwater.Pool(sim.device)):
        assert asked.will_fit("5GiB")
        assert asked.will_fit(5e9)
        assert not asked.will_fit("9000000000")
        assert not asked.will_fit(size for size in ["5GiB", 5e9])
