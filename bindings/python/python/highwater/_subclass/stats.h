// PyTorch's statistics for one device, over our pool and PyTorch's own allocator together.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <torch/headeronly/version.h>

namespace highwater {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using c10::CachingDeviceAllocator::DeviceStats;

constexpr size_t rounded(size_t bytes) { return (bytes + 511) / 512 * 512; }

constexpr bool is_large(size_t bytes) { return bytes > 1 << 20; }

class Stats {
 public:
  DeviceStats joint;

  size_t allocated_bytes() const { return joint.allocated_bytes[0].current; }
  size_t reserved_bytes() const { return joint.reserved_bytes[0].current; }
  size_t pool_bytes() const { return pool_bytes_; }
  // A paused tag's tensors are active, and hold nothing.
  size_t pool_idle_bytes() const { return pool_bytes_ - std::min(pool_bytes_, pool_active_bytes_); }
  size_t native_bytes() const { return reserved_bytes() - pool_bytes_; }

  void allocate(size_t bytes) {
    pool_active_bytes_ += rounded(bytes);
    for (size_t kind : kinds(bytes)) {
      joint.allocation[kind].increase(1);
      joint.allocated_bytes[kind].increase(rounded(bytes));
      joint.active[kind].increase(1);
      joint.active_bytes[kind].increase(rounded(bytes));
      joint.requested_bytes[kind].increase(bytes);
    }
  }

  // The program has let go of the memory.
  void free(size_t bytes) {
    for (size_t kind : kinds(bytes)) {
      joint.allocation[kind].decrease(1);
      joint.allocated_bytes[kind].decrease(rounded(bytes));
    }
  }

  // So have the streams.
  void complete(size_t bytes) {
    pool_active_bytes_ -= rounded(bytes);
    for (size_t kind : kinds(bytes)) {
      joint.active[kind].decrease(1);
      joint.active_bytes[kind].decrease(rounded(bytes));
      joint.requested_bytes[kind].decrease(bytes);
    }
  }

  // The pool has no part for small tensors, and no fixed segments, so it counts as one large segment.
  void set_pool_bytes(size_t bytes) {
    for (size_t kind : kinds(SIZE_MAX)) {
      change(joint.reserved_bytes[kind], pool_bytes_, bytes);
      change(joint.segment[kind], pool_bytes_ > 0, bytes > 0);
    }
    ++(bytes > pool_bytes_ ? joint.num_device_alloc : joint.num_device_free);
    pool_bytes_ = bytes;
  }

  // Adds what PyTorch's own allocator has done since the last call. Its totals are never reset and only rise, so
  // it does no harm if two threads bring their readings in the wrong order.
  void absorb(const DeviceStats &native) {
    for (auto array : ARRAYS) absorb(joint.*array, seen_.*array, native.*array);
    for (auto stat : STATS) absorb(joint.*stat, seen_.*stat, native.*stat);
    for (auto count : COUNTS) joint.*count += rise(seen_.*count, native.*count);
#if TORCH_VERSION_MINOR >= 13
    auto &pools = joint.reserved_bytes_by_private_pools, &seen_pools = seen_.reserved_bytes_by_private_pools;
    for (const auto &[id, now] : native.reserved_bytes_by_private_pools) absorb(pools[id], seen_pools[id], now);
    for (auto pool = pools.begin(); pool != pools.end();) {
      bool is_gone = !native.reserved_bytes_by_private_pools.count(pool->first);
      if (is_gone) seen_pools.erase(pool->first);
      pool = is_gone ? pools.erase(pool) : std::next(pool);
    }
#endif
    joint.max_split_size = native.max_split_size;
  }

  void reset_peaks() { for_each(&Stat::reset_peak); }

  void reset_totals() {
    for_each(&Stat::reset_accumulated);
    for (auto count : COUNTS) joint.*count = 0;
    joint.num_ooms = 0;
  }

 private:
  static constexpr StatArray DeviceStats::*ARRAYS[] = {
      &DeviceStats::allocation,     &DeviceStats::segment,         &DeviceStats::active,
      &DeviceStats::inactive_split, &DeviceStats::allocated_bytes, &DeviceStats::reserved_bytes,
      &DeviceStats::active_bytes,   &DeviceStats::requested_bytes, &DeviceStats::inactive_split_bytes};
  static constexpr Stat DeviceStats::*STATS[] = {&DeviceStats::oversize_allocations, &DeviceStats::oversize_segments};
  // Without `num_ooms`: we count the failures of both allocators.
  static constexpr int64_t DeviceStats::*COUNTS[] = {
      &DeviceStats::num_alloc_retries,  &DeviceStats::num_sync_all_streams,
      &DeviceStats::num_device_alloc,   &DeviceStats::num_device_free,
#if TORCH_VERSION_MINOR >= 12
      &DeviceStats::num_oom_rejections,
#endif
  };

  // "all", and "small_pool" or "large_pool".
  static std::array<size_t, 2> kinds(size_t bytes) { return {0, is_large(bytes) ? 2u : 1u}; }

  static void change(Stat &stat, size_t from, size_t to) {
    to > from ? stat.increase(to - from) : stat.decrease(from - to);
  }

  static int64_t rise(int64_t &seen, int64_t now) { return now > seen ? now - std::exchange(seen, now) : 0; }

  static void absorb(Stat &joint, Stat &seen, const Stat &now) {
    // Frees come first, since an allocation may release other memory on its way.
    joint.decrease(rise(seen.freed, now.freed));
    joint.increase(rise(seen.allocated, now.allocated));
  }

  static void absorb(StatArray &joint, StatArray &seen, const StatArray &now) {
    for (size_t kind = 0; kind < now.size(); ++kind) absorb(joint[kind], seen[kind], now[kind]);
  }

  void for_each(void (Stat::*reset)()) {
    for (auto array : ARRAYS)
      for (auto &stat : joint.*array) (stat.*reset)();
#if TORCH_VERSION_MINOR >= 13
    for (auto &[id, array] : joint.reserved_bytes_by_private_pools)
      for (auto &stat : array) (stat.*reset)();
#endif
    for (auto stat : STATS) ((joint.*stat).*reset)();
  }

  DeviceStats seen_;
  size_t pool_bytes_ = 0, pool_active_bytes_ = 0;
};

}  // namespace highwater
