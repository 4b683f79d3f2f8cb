// The extension module's functions, as `clients/api.rs` defines them. None takes the GIL.
#pragma once

#include <cstddef>
#include <cstdint>

namespace highwater {

enum class Status : int { ok, out_of_memory, failed };

struct Buffer;
struct Lease;
// A line of Python. It is never freed.
struct Line;

struct Allocation {
  Buffer *buffer;
  void *address;
  // What the pool holds afterwards.
  uint64_t reserved_bytes;
};

struct Holding {
  const Line *line;
  uint64_t bytes;
};

struct Figures {
  uint64_t reserved_bytes;
  // On the pool and PyTorch's own allocator together. Without one, the total.
  uint64_t limit_bytes;
  uint64_t total_bytes;
};

struct Api {
  // Why this thread's last call failed. A text lasts until the thread's next call.
  const char *(*failure)();
  Status (*cpu_alloc)(uint64_t bytes, void **address);
  // False if the memory is not ours.
  bool (*cpu_free)(void *address);
  // `bytes` are not zero, and `stream` is never destroyed. If the pool cannot serve that stream, the allocation is
  // left as it was.
  Status (*cuda_alloc)(int device, void *stream, uint64_t bytes, Allocation *);
  // It calls no driver.
  void (*cuda_free)(Buffer *);
  // Until the loan ends, which it must before the free, the buffer's tag cannot be paused.
  Status (*lend)(const Buffer *, Lease **);
  void (*end_loan)(Lease *);
  // The user's line that this thread is in, or null.
  const Line *(*line)();
  // The lines that hold most, as the end of an out-of-memory report.
  const char *(*describe)(const Holding *, size_t count);
  Status (*figures)(int device, Figures *);
  Status (*set_fraction)(int device, double fraction);
  // What PyTorch's own allocator holds, which the pool's limit must leave room for.
  Status (*set_outside)(int device, uint64_t bytes);
  Status (*trim)(int device);
  Status (*enable_peer_access)(int device, int owner);
};

static const Api *api;

}  // namespace highwater
