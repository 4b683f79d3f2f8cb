// A test double of the CUDA runtime, preloaded so that the real PyTorch starts on the driver's test double.
// It has just enough for PyTorch to make, copy and free tensors. It runs no kernels.
#include <cstddef>

extern "C" {
int cuInit(unsigned flags);
int cuDeviceGetCount(int *count);
int cuDevicePrimaryCtxRetain(void **context, int device);
int cuCtxSetCurrent(void *context);
int cuCtxSynchronize();
int cuStreamCreate(void **stream, unsigned flags);
int cuStreamSynchronize(void *stream);
int cuMemcpyHtoDAsync_v2(void *dst, const void *src, size_t bytes, void *stream);
int cuMemcpyDtoHAsync_v2(void *dst, const void *src, size_t bytes, void *stream);
int cuMemcpyDtoDAsync_v2(void *dst, const void *src, size_t bytes, void *stream);

static thread_local int current;

static int enter() {
  void *context;
  return cuInit(0) ?: cuDevicePrimaryCtxRetain(&context, current) ?: cuCtxSetCurrent(context);
}

int cudaGetDeviceCount(int *count) { return cuInit(0) ?: cuDeviceGetCount(count); }
int cudaGetDevice(int *device) { return *device = current, 0; }
int cudaSetDevice(int device) { return current = device, enter(); }
int cudaGetLastError() { return 0; }
int cudaGetDeviceProperties(void *, int) { return 0; }
int cudaDeviceSynchronize() { return enter() ?: cuCtxSynchronize(); }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -1, 0; }
int cudaStreamCreateWithPriority(void **stream, unsigned flags, int) { return enter() ?: cuStreamCreate(stream, flags); }
int cudaStreamSynchronize(void *stream) { return enter() ?: cuStreamSynchronize(stream); }
int cudaStreamIsCapturing(void *, int *status) { return *status = 0; }

int cudaMemcpyAsync(void *dst, const void *src, size_t bytes, int kind, void *stream) {
  auto copy = kind == 1 ? cuMemcpyHtoDAsync_v2 : kind == 2 ? cuMemcpyDtoHAsync_v2 : cuMemcpyDtoDAsync_v2;
  return enter() ?: copy(dst, src, bytes, stream);
}
}
