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
  void operator()(Buffer *buffer) const { api->cuda_free(buffer); }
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
  std::unique_ptr<Buffer, FreeBuffer> buffer;
  Context context;
  // From `record_stream`.
  std::vector<CUDAStream> users;
  // Both are set once it has been sent to another process.
  std::unique_ptr<Lease, EndLoan> lease;
  std::unique_ptr<Offer> offer;
};

// The pool could watch those streams itself, but not another device's, nor one that its owner then destroys.
class Awaited {
 public:
  bool empty() const { return entries_.empty(); }

  // An event that is recorded in a capture marks no real work, so during one that is left to the next poll.
  void add(Block block, std::shared_ptr<Buffer> buffer, bool is_capturing) {
    void *address = block.address;
    size_t users = block.users.size();
    entries_.emplace(address, Entry{std::move(block), std::move(buffer), users});
    is_capturing ? unmarked_.push_back(address) : mark_ends(address);
  }

  // Shows `finish` the blocks that all their streams have passed, and gives them back to the pool.
  template <class Finish>
  void poll(bool waits, Finish finish) {
    for (void *address : std::exchange(unmarked_, {})) mark_ends(address);
    for (auto &[_, ends] : ends_) {
      while (!ends.empty()) {
        auto [event, address] = ends.front();
        cudaError_t status = waits ? cudaEventSynchronize(event) : cudaEventQuery(event);
        if (status == cudaErrorNotReady) {
          (void)cudaGetLastError();
          break;
        }
        ends.pop_front();
        // If this throws, the block is never reused.
        C10_CUDA_CHECK(status);
        C10_CUDA_CHECK_WARN(cudaEventDestroy(event));
        auto entry = entries_.find(address);
        if (--entry->second.users_left > 0) continue;
        finish(entry->second.block);
        entries_.erase(entry);
      }
    }
    std::erase_if(ends_, [](const auto &stream) { return stream.second.empty(); });
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (const auto &[_, entry] : entries_) visit(entry.block);
  }

 private:
  struct Entry {
    Block block;
    std::shared_ptr<Buffer> buffer;
    size_t users_left;
  };

  struct End {
    cudaEvent_t event;
    void *address;
  };

  // If this throws, the block is never reused.
  void mark_ends(void *address) {
    for (CUDAStream user : entries_.at(address).block.users) {
      c10::cuda::CUDAGuard guard(user.device_index());
      cudaEvent_t event;
      C10_CUDA_CHECK(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
      C10_CUDA_CHECK(cudaEventRecord(event, user.stream()));
      ends_[user].push_back({event, address});
    }
  }

  std::unordered_map<void *, Entry> entries_;
  std::vector<void *> unmarked_;
  // In each stream's order, so a poll asks about few.
  std::unordered_map<CUDAStream, std::deque<End>> ends_;
};

}  // namespace highwater
