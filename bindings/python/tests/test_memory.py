import pickle

import pytest
from support import MIB

import highwater


def take(mib, on):
    return highwater.empty(mib * MIB, "uint8", on)


def test_pool_statistics_list_the_blocks_of_both_parts(sim):
    pool = highwater.Pool(sim.device, backing="blocks", unit_bytes=16 * MIB)
    _kept = take(40, pool.persistent()), take(4, pool)
    stats = pool.memory_stats()
    assert stats["common"]["blocks"] == [{"size_bytes": 16 * MIB, "allocated_bytes": 4 * MIB, "stream": 0}]
    assert stats["persistent"]["allocated_bytes"] == 40 * MIB
    assert (stats["backing"], stats["limit_bytes"], stats["idle_bytes"]) == ("blocks", None, 12 * MIB)


def test_dicts_have_the_keys_that_their_types_declare(sim):
    pool = highwater.Pool(sim.device)
    pool.reserve(MIB)
    stats = pool.memory_stats()
    assert sim.device.memory_stats().keys() == highwater.Stats.__required_keys__
    assert stats.keys() == highwater.PoolStats.__required_keys__
    assert stats["common"].keys() == highwater.PartStats.__required_keys__
    assert stats["common"]["blocks"][0].keys() == highwater.BlockStats.__required_keys__


def test_allocated_memory_goes_by_kind(sim):
    cpu = highwater.device("cpu")
    before = cpu.allocated_memory().host
    _kept = take(3, sim.device), take(2, cpu)
    assert sim.device.allocated_memory() == highwater.ByKind(device=3 * MIB, host=0, pinned_host=0, unified=0)
    assert cpu.allocated_memory().host == before + 2 * MIB


def test_each_peak_has_its_own_reset(sim):
    def peaks():
        stats = sim.device.memory_stats()
        return stats["peak_allocated_bytes"] // MIB, stats["peak_reserved_bytes"] // MIB

    pool = highwater.Pool(sim.device)
    pool.reserve(64 * MIB)
    take(40, pool)
    pool.trim()
    assert peaks() == (40, 64)
    sim.device.reset_peak_allocated()
    assert peaks() == (0, 64)
    sim.device.reset_peak_reserved()
    assert peaks() == (0, 0)


def test_scopes_nest_and_stop_with_their_block(sim):
    _kept = take(50, sim.device)
    with sim.device.peak_scope() as outer:
        take(100, sim.device)
        with sim.device.peak_scope() as inner:
            take(30, sim.device)
    take(500, sim.device)
    assert (outer.peak_bytes, outer.growth_bytes) == (150 * MIB, 100 * MIB)
    assert (inner.start_bytes, inner.peak_bytes, inner.growth_bytes) == (50 * MIB, 80 * MIB, 30 * MIB)


def test_tags_count_direct_and_pooled_arrays(sim):
    _kept = take(2, sim.device.tagged("direct"))
    take(6, highwater.Pool(sim.device).tagged("pooled"))
    assert sim.device.tags() == {"direct": (2 * MIB, 2 * MIB), "pooled": (0, 6 * MIB)}


def test_running_out_raises_the_report_and_the_pool_goes_on(sim):
    pool = highwater.Pool(sim.device, limit=100 * MIB)
    _kept = take(60, pool.tagged("weights"))
    assert pool.will_fit([30 * MIB, 14 * MIB]) == (False, 4 * MIB, "limit")
    with pytest.raises(MemoryError, match=r"weights 60\.0 MiB") as caught:
        take(44, pool)
    # As it would come back from a worker process.
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.device, error.cause) == (sim.device.id, "limit")
    assert (error.requested_bytes, error.shortfall_bytes) == (44 * MIB, 4 * MIB)
    assert error.largest_tags["weights"].allocated_bytes == error.stats["allocated_bytes"] == 60 * MIB
    assert error.reading.total_bytes == 8 << 30
    assert pool.will_fit([40 * MIB])
    assert take(40, pool).nbytes == 40 * MIB


def test_other_processes_are_blamed_for_their_share(sim):
    sim.set_others_bytes(7 << 30)
    assert sim.device.will_fit([2 << 30]) == (False, 1 << 30, "other_users")
    with pytest.raises(highwater.OutOfMemoryError) as caught:
        take(2048, sim.device)
    assert caught.value.cause == "other_users"


def test_too_large_is_not_out_of_memory():
    with pytest.raises(ValueError, match="too large"):
        take(2, highwater.Sim(1 << 30, max_allocation_bytes=MIB).device)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"limit": 1, "limit_fraction": 0.5}, "not both"),
        ({"limit_fraction": 2}, "fraction"),
        ({"backing": "x"}, "pages"),
    ],
)
def test_bad_pool_settings_are_refused(settings, words):
    with pytest.raises(ValueError, match=words):
        highwater.Pool("cpu", **settings)


def test_a_history_saves_what_happened(sim, tmp_path):
    history = highwater.History(sim.device)
    take(2, sim.device)
    history.save(tmp_path / "memory.pickle")
    (events,) = pickle.loads((tmp_path / "memory.pickle").read_bytes())["device_traces"]
    assert [event["size"] for event in events if event["action"] == "alloc"] == [2 * MIB]
    with pytest.raises(FileNotFoundError):
        history.save(tmp_path / "no" / "folder")


def test_more_sizes_than_the_host_can_list_raise(sim):
    for allocator in (sim.device, highwater.Pool(sim.device)):
        with pytest.raises(MemoryError):
            allocator.will_fit(range(1 << 59))


def test_how_many_fit_counts_units_or_says_that_nothing_tells(sim):
    pool, layer = highwater.Pool(sim.device, limit=400 * MIB), [4 * MIB, 6 * MIB]
    assert pool.how_many_fit([], layer) == 40
    assert pool.how_many_fit([280 * MIB], layer, headroom_bytes=20 * MIB) == 10
    assert pool.how_many_fit([500 * MIB], layer) == 0
    assert highwater.Pool(highwater.Sim(1 << 30, has_available_figure=False).device).how_many_fit([], layer) is None
    with pytest.raises(ValueError, match="no memory"):
        pool.how_many_fit([], [])


def test_a_device_trims_all_its_pools(sim):
    pools = [highwater.Pool(sim.device) for _ in range(2)]
    for pool in pools:
        pool.reserve(10 * MIB)
    sim.device.trim()
    assert sim.device.memory_stats()["reserved_bytes"] == 0


def test_the_cpu_refuses_what_will_not_fit():
    cpu = highwater.device("cpu")
    reading = cpu.memory()
    too_much = (reading.available_bytes + reading.total_bytes) // 2
    for source in (cpu, highwater.Pool(cpu)):
        assert source.will_fit([too_much]).fits is False
        with pytest.raises(highwater.OutOfMemoryError):
            highwater.empty(too_much, "uint8", source)
