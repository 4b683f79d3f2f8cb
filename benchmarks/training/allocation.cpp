// Times a recorded sequence of allocations and frees through whichever allocator PyTorch has for a device.
#include <c10/core/Allocator.h>

#include <chrono>
#include <vector>

// `sizes[i]` bytes go into `slots[i]`, or that slot is freed if it is negative. Returns nanoseconds for each event.
extern "C" double replay(int device_type, const int64_t *slots, const int64_t *sizes, size_t events, int passes) {
  c10::Allocator *allocator = c10::GetAllocator(static_cast<c10::DeviceType>(device_type));
  std::vector<c10::DataPtr> live(events);
  auto start = std::chrono::steady_clock::now();
  for (int pass = 0; pass < passes; ++pass)
    for (size_t event = 0; event < events; ++event)
      live[slots[event]] = sizes[event] < 0 ? c10::DataPtr() : allocator->allocate(sizes[event]);
  return std::chrono::duration<double, std::nano>(std::chrono::steady_clock::now() - start).count() / events / passes;
}
