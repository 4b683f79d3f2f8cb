// The record of one allocation, and the freed ones that other streams may still use.
#pragma once

#include <c10/cuda/CUDAGuard.h>

#include <deque>
#include <unordered_map>

#include "api.h"
#include "sharing.h"

namespace highwater {

using c10::cuda::CUDAStream;
using Context = std::shared_ptr<c10::GatheredContext>;

struct FreeBuffer {
  void operator()(Buffer *buffer) const { api->free(buffer); }
};

struct EndLoan {
  void operator()(Lease *lease) const { api->end_loan(lease); }
};

struct Block {
  void *address;
  size_t bytes;
  c10::Stream stream;
  const Line *line;
  // Null if PyTorch's own allocator has the block, and then knows the rest.
  std::unique_ptr<Buffer, FreeBuffer> buffer = nullptr;
  Context context = nullptr;
  // From `record_stream`.
  std::vector<CUDAStream> users = {};
  // Both are set once it has been sent to another process.
  std::unique_ptr<Lease, EndLoan> lease = nullptr;
  std::unique_ptr<Offer> offer = nullptr;
};

// The pool could watch those streams itself, but not another device's, nor one that its owner then destroys.
class Awaited {
 public:
  using Event = std::shared_ptr<CUevent_st>;

  // This alone needs no lock.
  bool empty() const { return is_empty_.load(std::memory_order_relaxed); }

  // An event that is recorded in a capture marks no real work, so during one that is left to the next poll.
  void add(Block block, bool is_capturing) {
    void *address = block.address;
    size_t users = block.users.size();
    entries_.emplace(address, Entry{std::move(block), users});
    is_empty_ = false;
    is_capturing ? unmarked_.push_back(address) : mark_ends(address);
  }

  // Shows `finish` the blocks that all their streams have passed, and gives them back to the pool.
  template <class Finish>
  void poll(Finish finish) {
    for (void *address : std::exchange(unmarked_, {})) mark_ends(address);
    for (auto &[_, ends] : ends_) {
      while (!ends.empty()) {
        cudaError_t status = cudaEventQuery(ends.front().event.get());
        if (status == cudaErrorNotReady) {
          (void)cudaGetLastError();
          break;
        }
        auto entry = entries_.find(ends.front().address);
        ends.pop_front();
        // If this throws, the block is never reused.
        C10_CUDA_CHECK(status);
        if (--entry->second.users_left > 0) continue;
        finish(entry->second.block);
        entries_.erase(entry);
      }
    }
    std::erase_if(ends_, [](const auto &stream) { return stream.second.empty(); });
    is_empty_ = entries_.empty();
  }

  // After these, a poll finishes every block that the last one left.
  std::vector<Event> last_events() const {
    std::vector<Event> events;
    for (const auto &[_, ends] : ends_)
      if (!ends.empty()) events.push_back(ends.back().event);
    return events;
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto &[_, entry] : entries_) visit(entry.block);
  }

 private:
  struct Entry {
    Block block;
    size_t users_left;
  };

  struct End {
    Event event;
    void *address;
  };

  // If this throws, the block is never reused.
  void mark_ends(void *address) {
    for (CUDAStream user : entries_.at(address).block.users) {
      c10::cuda::CUDAGuard guard(user.device_index());
      cudaEvent_t event;
      C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
      Event owned(event, [](cudaEvent_t event) { C10_CUDA_CHECK_WARN(cudaEventDestroy(event)); });
      C10_CUDA_CHECK(cudaEventRecord(event, user.stream()));
      ends_[user].push_back({std::move(owned), address});
    }
  }

  std::unordered_map<void *, Entry> entries_;
  std::atomic<bool> is_empty_ = true;
  std::vector<void *> unmarked_;
  // In each stream's order, so a poll asks about few.
  std::unordered_map<CUDAStream, std::deque<End>> ends_;
};

}  // namespace highwater
