// One device's live tensors, and the choice of who serves each.
//
// PyTorch's own allocator, the *native* one, serves what our pool must not: private pools, whose addresses graphs
// and checkpoints fix, and streams that their owners may destroy. It may take the GIL and free tensors, so it is
// called with no lock of ours held.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

#include <map>

#include "api.h"
#include "block.h"
#include "history.h"
#include "stats.h"

namespace highwater {

namespace caching = c10::cuda::CUDACachingAllocator;
using c10::MempoolId_t;
using c10::CachingAllocator::format_size;

static caching::CUDAAllocator *native;
// For its cached blocks. Its `raw_delete` would take them for uncached ones while caching is disabled.
static c10::DeleterFnPtr native_deleter;

// On all devices. While there is one, CUDA forbids many calls on every thread that has not relaxed its mode.
static std::atomic<int> captures_anywhere;

inline void check(Status status) { TORCH_CHECK(status == Status::ok, api->failure()); }

// Thrown under the lock, and reported outside it.
struct Shortage {
  std::string message;
};

class Card {
 public:
  History history;

  explicit Card(c10::DeviceIndex index) : index_(index) {}

  // Null if it is for the native allocator.
  void *allocate(size_t bytes, CUDAStream stream, cudaStream_t handle, const Context &context) {
    const Line *line = api->line();
    std::lock_guard lock(mutex_);
    if (!routes_.empty() || std::ranges::count(green_streams_, handle) > 0) return nullptr;
    auto relaxed = relax();
    start();
    poll(false, context);
    Allocation placed{};
    auto status = api->cuda_alloc(index_, handle, bytes, &placed);
    // Libraries that retry with a smaller batch look for PyTorch's own first words.
    if (status == Status::out_of_memory)
      throw Shortage{
          c10::str("CUDA out of memory. Tried to allocate ", format_size(rounded(bytes)), ". ", api->failure())};
    check(status);
    if (!placed.buffer) return green_streams_.push_back(handle), nullptr;
    decltype(Block::buffer) buffer(placed.buffer);
    blocks_.emplace(placed.address, Block{placed.address, bytes, stream.unwrap(), line, std::move(buffer), context});
    note_pool_bytes(placed.reserved_bytes);
    stats_.allocate(bytes);
    record(TraceEntry::ALLOC, placed.address, bytes, stream.unwrap(), context);
    report(placed.address, rounded(bytes));
    return placed.address;
  }

  void *allocate_natively(size_t bytes, cudaStream_t stream) {
    share_limit();
    try {
      void *address = native->raw_alloc_with_stream(bytes, stream);
      add_native(address, bytes);
      return address;
    } catch (const c10::OutOfMemoryError &error) {
      auto pool = format_size(figures().reserved_bytes);
      throw Shortage{c10::str(error.what_without_backtrace(), "\nThose figures are of PyTorch's private pools and ",
                              "external streams. Beside them, highwater's pool holds ", pool, ".")};
    }
  }

  void add_native(void *address, size_t bytes) {
    Block block{address, bytes, c10::Stream(c10::Stream::DEFAULT, {c10::kCUDA, index_}), api->line()};
    absorb();
    std::lock_guard lock(mutex_);
    blocks_.insert_or_assign(address, std::move(block));
    poll(false);
  }

  void forget_native(void *address) {
    std::lock_guard lock(mutex_);
    blocks_.erase(address);
  }

  // False if the address is not this device's.
  bool free(void *address) {
    auto context = history.gather(RecordContext::ALL);
    std::unique_lock lock(mutex_);
    auto found = blocks_.find(address);
    if (found == blocks_.end()) return false;
    Block block = std::move(found->second);
    blocks_.erase(found);
    if (!block.buffer) {
      lock.unlock();
      native_deleter(address);
      absorb();
      return true;
    }
    block.offer = nullptr;
    block.lease = nullptr;
    if (const auto *tracer = c10::impl::GPUTrace::get_trace()) [[unlikely]] {
      // It runs Python.
      lock.unlock();
      (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(address));
      lock.lock();
    }
    stats_.free(block.bytes);
    record(TraceEntry::FREE_REQUESTED, address, block.bytes, block.stream, context ? context : block.context);
    report(address, -int64_t(rounded(block.bytes)));
    if (block.users.empty()) complete(block, context);
    if (block.users.empty() && captures_ == 0) [[likely]]
      return true;
    std::shared_ptr<Buffer> buffer = std::move(block.buffer);
    hold({buffer, rounded(block.bytes)});
    if (!block.users.empty()) awaited_.add(std::move(block), std::move(buffer), captures_ > 0);
    return true;
  }

  // Calls `look` under the lock if our pool has a block there.
  template <class Look>
  bool with_block(const void *address, Look look) {
    std::lock_guard lock(mutex_);
    auto found = blocks_.find(const_cast<void *>(address));
    return found != blocks_.end() && found->second.buffer && (look(found->second), true);
  }

  // Gives idle memory back, unless a capture forbids the waits that this takes.
  bool trim() {
    std::lock_guard lock(mutex_);
    if (!has_started_ || captures_ > 0) return false;
    auto relaxed = relax();
    poll(true);
    refresh();
    check(api->trim(index_));
    refresh();
    return true;
  }

  // Brings the joint figures, and the pool's part of the limit, up to date with the native allocator.
  void absorb() {
    auto reading = native->getDeviceStats(index_);
    std::lock_guard lock(mutex_);
    stats_.absorb(reading);
    fit_beside_native();
  }

  template <class Work>
  auto with_stats(Work work) {
    absorb();
    std::lock_guard lock(mutex_);
    refresh();
    return work(stats_);
  }

  Figures figures() {
    std::lock_guard lock(mutex_);
    start();
    return refresh();
  }

  size_t idle_bytes() {
    std::lock_guard lock(mutex_);
    refresh();
    return stats_.pool_idle_bytes() - std::min(stats_.pool_idle_bytes(), held_bytes());
  }

  void set_fraction(double fraction) {
    std::lock_guard lock(mutex_);
    TORCH_CHECK(captures_ == 0, "highwater cannot change its limit during a capture: set the fraction before it");
    start();
    check(api->set_fraction(index_, fraction));
  }

  // While any allocations go to a private pool, all go to the native allocator, which knows which.
  void begin_route(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    routes_.push_back(id);
  }

  void end_route(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    if (auto route = std::ranges::find(routes_, id); route != routes_.end()) routes_.erase(route);
  }

  void count_capture(int change) {
    std::lock_guard lock(mutex_);
    captures_ += change;
    captures_anywhere += change;
  }

  // The last graph of that private pool is gone.
  void release_held(MempoolId_t id) {
    std::lock_guard lock(mutex_);
    auto held = held_.extract(id);
    if (!held) return;
    for (auto &each : held.mapped()) hold(each);
    if (captures_ > 0) return;
    // A replay may still be running, on any stream.
    c10::cuda::CUDAGuard guard(index_);
    auto relaxed = relax();
    C10_CUDA_CHECK_WARN(cudaDeviceSynchronize());
  }

  // Adjacent blocks of one stream make a segment. The idle memory has no fixed place, and is one more, at address 0.
  std::vector<SegmentInfo> segments() {
    std::lock_guard lock(mutex_);
    refresh();
    std::map<char *, std::pair<const Block *, bool>> by_address;
    for (const auto &[address, block] : blocks_)
      if (block.buffer) by_address[static_cast<char *>(address)] = {&block, true};
    awaited_.for_each([&](const Block &block) { by_address[static_cast<char *>(block.address)] = {&block, false}; });

    std::vector<SegmentInfo> segments;
    auto add = [&](size_t address, void *stream, const BlockInfo &block) {
      if (segments.empty() || segments.back().stream != stream ||
          segments.back().address + segments.back().total_size != address)
        segments.push_back(
            {.device = index_, .address = address, .stream = stream, .is_large = true, .is_expandable = true});
      auto &segment = segments.back();
      segment.total_size += block.size;
      segment.requested_size += block.requested_size;
      segment.allocated_size += block.allocated ? block.size : 0;
      segment.active_size += block.active ? block.size : 0;
      segment.blocks.push_back(block);
    };
    for (auto [address, found] : by_address) {
      auto [block, is_allocated] = found;
      add(size_t(address), CUDAStream(block->stream).stream(),
          {rounded(block->bytes), block->bytes, 0, is_allocated, true, block->context});
    }
    if (size_t idle_bytes = stats_.pool_idle_bytes()) add(0, nullptr, {.size = idle_bytes});
    return segments;
  }

  // Counts and records a failure, and returns the lines that hold the memory.
  std::string note_failure(size_t bytes, CUDAStream stream, size_t free_bytes, const Context &context) {
    std::lock_guard lock(mutex_);
    refresh();
    ++stats_.joint.num_ooms;
    record(TraceEntry::OOM, reinterpret_cast<void *>(free_bytes), bytes, stream.unwrap(), context);
    c10::reportOutOfMemoryToProfiler(rounded(bytes), stats_.allocated_bytes(), stats_.reserved_bytes(),
                                     {c10::kCUDA, index_});
    std::vector<Holding> holdings;
    for (const auto &[_, block] : blocks_) holdings.push_back({block.line, block.bytes});
    std::string holders = api->describe(holdings.data(), holdings.size());
    if (size_t held = held_bytes())
      holders +=
          c10::str("\n  graphs  keep ", format_size(held), " that was freed during their capture: free it before that");
    return holders;
  }

  void record(TraceEntry::Action action, const void *address, size_t bytes, c10::Stream stream, const Context &context,
              const std::string *metadata = nullptr) {
    if (!history.is_on()) [[likely]]
      return;
    history.record({action,
                    index_,
                    size_t(address),
                    bytes,
                    CUDAStream(stream).stream(),
                    {0, 0},
                    0,
                    context,
                    compile_contexts.empty() ? "N/A" : compile_contexts.back(),
                    metadata ? *metadata : native->getUserMetadata()});
  }

 private:
  struct Held {
    std::shared_ptr<Buffer> buffer;
    size_t bytes;
  };

  static std::optional<c10::cuda::CUDAStreamCaptureModeGuard> relax() {
    if (captures_anywhere.load(std::memory_order_relaxed) == 0) [[likely]]
      return std::nullopt;
    return std::optional<c10::cuda::CUDAStreamCaptureModeGuard>(std::in_place, cudaStreamCaptureModeRelaxed);
  }

  // The pool is made on first need, since a process seldom uses every device that it sees.
  void start() {
    if (has_started_) [[likely]]
      return;
    // From PYTORCH_ALLOC_CONF. It takes no lock.
    if (double fraction = native->getMemoryFraction(index_); fraction < 1) check(api->set_fraction(index_, fraction));
    has_started_ = true;
  }

  Figures refresh() {
    Figures now{};
    if (has_started_) check(api->figures(index_, &now));
    note_pool_bytes(now.reserved_bytes);
    return now;
  }

  void note_pool_bytes(size_t now) {
    size_t before = stats_.pool_bytes();
    if (now == before) [[likely]]
      return;
    stats_.set_pool_bytes(now);
    // As if the pool were one segment at address 0.
    record(now > before ? TraceEntry::SEGMENT_MAP : TraceEntry::SEGMENT_UNMAP,
           reinterpret_cast<void *>(std::min(now, before)), now > before ? now - before : before - now,
           c10::Stream(c10::Stream::DEFAULT, {c10::kCUDA, index_}), nullptr);
  }

  // Not during a capture, since getting under a lower limit may wait for streams.
  void fit_beside_native() {
    if (captures_ > 0 || stats_.native_bytes() == outside_bytes_) return;
    start();
    auto relaxed = relax();
    if (api->set_outside(index_, stats_.native_bytes()) == Status::ok) outside_bytes_ = stats_.native_bytes();
  }

  // Leaves the native allocator what the pool does not hold.
  void share_limit() {
    auto [reserved, limit, total] = figures();
    double fraction = limit < total ? double(limit - std::min(reserved, limit)) / total : 1;
    if (native_fraction_.exchange(fraction) != fraction) native->setMemoryFraction(fraction, index_);
  }

  void report(void *address, int64_t bytes) {
    c10::reportMemoryUsageToProfiler(address, bytes, stats_.allocated_bytes(), stats_.reserved_bytes(),
                                     {c10::kCUDA, index_});
  }

  void complete(Block &block, const Context &context) {
    stats_.complete(block.bytes);
    record(TraceEntry::FREE_COMPLETED, block.address, block.bytes, block.stream, context ? context : block.context);
  }

  // What is freed during a capture may be an input of its graph, and so is kept as long as the graph's own memory.
  void hold(const Held &held) {
    if (captures_ > 0)
      for (auto id : routes_) held_[id].push_back(held);
  }

  size_t held_bytes() const {
    std::map<Buffer *, size_t> distinct;
    for (const auto &[_, list] : held_)
      for (const auto &[buffer, bytes] : list) distinct[buffer.get()] = bytes;
    size_t sum = 0;
    for (auto [_, bytes] : distinct) sum += bytes;
    return sum;
  }

  void poll(bool waits, const Context &context = nullptr) {
    if (awaited_.empty() || captures_ > 0) [[likely]]
      return;
    auto relaxed = relax();
    awaited_.poll(waits, [&](Block &block) { complete(block, context); });
  }

  const c10::DeviceIndex index_;
  std::mutex mutex_;
  bool has_started_ = false;
  ska::flat_hash_map<void *, Block> blocks_;
  Awaited awaited_;
  std::vector<MempoolId_t> routes_;
  // PyTorch's own, but made while a green context was current. The pool has refused them.
  std::vector<cudaStream_t> green_streams_;
  int captures_ = 0;
  std::map<MempoolId_t, std::vector<Held>> held_;
  Stats stats_;
  size_t outside_bytes_ = 0;
  std::atomic<double> native_fraction_ = -1;
};

}  // namespace highwater
