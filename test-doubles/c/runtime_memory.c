// The CUDA runtime's test double: memory, copies, and sharing with other processes.
#include <string.h>

#include "runtime.h"

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) { return IN_CONTEXT(cuMemGetInfo(free, total)); }

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  *pointer = NULL;
  return IN_CONTEXT(bytes ? cuMemAlloc((CUdeviceptr *)pointer, bytes) : CUDA_SUCCESS);
}

cudaError_t cudaFree(void *pointer) { return IN_CONTEXT(pointer ? cuMemFree((uintptr_t)pointer) : CUDA_SUCCESS); }

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  *pointer = NULL;
  return IN_CONTEXT(bytes ? cuMemHostAlloc(pointer, bytes, flags) : CUDA_SUCCESS);
}

cudaError_t cudaMallocHost(void **pointer, size_t bytes) { return cudaHostAlloc(pointer, bytes, 0); }

cudaError_t cudaFreeHost(void *pointer) { return IN_CONTEXT(pointer ? cuMemFreeHost(pointer) : CUDA_SUCCESS); }

cudaError_t cudaHostRegister(void *pointer, size_t bytes, unsigned flags) {
  return IN_CONTEXT(cuMemHostRegister(pointer, bytes, flags));
}

cudaError_t cudaHostUnregister(void *pointer) { return IN_CONTEXT(cuMemHostUnregister(pointer)); }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  *attributes = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = cudaInvalidDeviceId};
  if (cuPointerGetAttribute(&attributes->type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (uintptr_t)pointer))
    return cudaSuccess;
  attributes->devicePointer = (void *)pointer;
  attributes->hostPointer = attributes->type == cudaMemoryTypeHost ? (void *)pointer : NULL;
  return noted(cuPointerGetAttribute(&attributes->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (uintptr_t)pointer));
}

cudaError_t cudaMemcpyAsync(void *dst, const void *src, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream) {
  if (kind > cudaMemcpyDefault) return noted(cudaErrorInvalidMemcpyDirection);
  return IN_CONTEXT_OF(stream, cuMemcpyAsync((uintptr_t)dst, (uintptr_t)src, bytes, stream));
}

cudaError_t cudaMemcpy(void *dst, const void *src, size_t bytes, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(dst, src, bytes, kind, NULL) ?: cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemcpyPeerAsync(void *dst, int dst_device, const void *src, int src_device, size_t bytes,
                                cudaStream_t stream) {
  CUcontext to, from;
  TRY(noted(primary_context(dst_device, &to) ?: primary_context(src_device, &from)));
  return IN_CONTEXT_OF(stream, cuMemcpyPeerAsync((uintptr_t)dst, to, (uintptr_t)src, from, bytes, stream));
}

cudaError_t cudaMemsetAsync(void *dst, int value, size_t bytes, cudaStream_t stream) {
  return IN_CONTEXT_OF(stream, cuMemsetD8Async((uintptr_t)dst, value, bytes, stream));
}

cudaError_t cudaMemset(void *dst, int value, size_t bytes) { return cudaMemsetAsync(dst, value, bytes, NULL); }

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *pointer) {
  return IN_CONTEXT(cuIpcGetMemHandle((CUipcMemHandle *)handle, (uintptr_t)pointer));
}

cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  CUipcMemHandle same;
  memcpy(&same, &handle, sizeof same);
  return IN_CONTEXT(cuIpcOpenMemHandle((CUdeviceptr *)pointer, same, flags));
}

cudaError_t cudaIpcCloseMemHandle(void *pointer) { return IN_CONTEXT(cuIpcCloseMemHandle((uintptr_t)pointer)); }
