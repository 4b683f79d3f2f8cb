// Asks for segments as NCCL's hook does, which then registers each with the driver.
#include <c10/cuda/CUDACachingAllocator.h>

extern "C" int list_segments(uint64_t *addresses, int most) {
  int count = 0;
  for (const auto &segment : c10::cuda::CUDACachingAllocator::snapshot().segments)
    if (count < most) addresses[count++] = segment.address;
  return count;
}
