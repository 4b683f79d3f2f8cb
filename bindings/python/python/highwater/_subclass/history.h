// What `_record_memory_history` keeps for one device.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "block.h"

namespace highwater {

using namespace c10::CachingDeviceAllocator;

// The graphs that `torch.compile` is in, innermost last.
static thread_local std::vector<std::string> compile_contexts;

class History {
 public:
  bool is_on() const { return is_on_.load(std::memory_order_relaxed); }

  void configure(bool is_on, CreateContextFn gather, size_t max_entries, RecordContext when, bool clears,
                 const std::vector<std::string> &skipped_actions) {
    unsigned skipped = 0;
    for (const auto &action : skipped_actions) skipped |= 1u << parseTraceEntryAction(action);
    skipped_ = skipped;
    gather_ = is_on ? gather : nullptr;
    when_ = is_on ? when : RecordContext::NEVER;
    is_on_ = is_on;
    std::deque<TraceEntry> dropped;
    std::lock_guard lock(mutex_);
    max_entries_ = std::max<size_t>(max_entries, 1);
    if (!is_on || clears) dropped.swap(entries_);
  }

  // The caller's stack, if it is wanted at `level`. This takes the GIL, so no lock of ours may be held.
  Context gather(RecordContext level) const {
    auto gather = when_.load(std::memory_order_relaxed) >= level ? gather_.load() : nullptr;
    return gather ? gather() : nullptr;
  }

  void record(TraceEntry entry) {
    if (!is_on() || skipped_ & 1u << entry.action_) return;
    if (when_ < RecordContext::ALLOC) entry.context_ = nullptr;
    entry.time_.t_ = c10::getTime() / 1000;
    std::lock_guard lock(mutex_);
    entries_.push_back(std::move(entry));
    while (entries_.size() > max_entries_) entries_.pop_front();
  }

  std::vector<TraceEntry> entries() const {
    std::lock_guard lock(mutex_);
    return {entries_.begin(), entries_.end()};
  }

 private:
  std::atomic<bool> is_on_ = false;
  std::atomic<RecordContext> when_ = RecordContext::NEVER;
  std::atomic<CreateContextFn> gather_ = nullptr;
  std::atomic<unsigned> skipped_ = 0;
  mutable std::mutex mutex_;
  size_t max_entries_ = 1;
  std::deque<TraceEntry> entries_;
};

}  // namespace highwater
