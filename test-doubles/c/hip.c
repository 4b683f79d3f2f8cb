// The HIP test double.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "hip_double.h"

// `hipDeviceAttributeVirtualMemoryManagementSupported`, which old headers lack.
#define ATTRIBUTE_MAPS_PAGES 89

_Thread_local int current;
static _Thread_local int last_error;

int start(void) {
  configure("HIGHWATER_DOUBLE_HIP", "1024,768,512", "HIP_VISIBLE_DEVICES");
  return visible_count ? OK : NO_DEVICE;
}

int kept(int status) {
  if (status && status != NOT_READY) last_error = status;
  return status;
}

// Begins a call about `handle`, as `stream`. Null is the current device's default stream.
#define ENTER_STREAM(handle) \
  ENTER_DEVICE(current);     \
  Stream *stream = find_stream(card, handle)

hipError_t hipInit(unsigned flags) {
  ENTER;
  return kept(flags ? INVALID_VALUE : OK);
}

hipError_t hipGetLastError(void) {
  count_call(__func__);
  int error = last_error;
  last_error = OK;
  return error;
}

hipError_t hipRuntimeGetVersion(int *version) {
  *version = atoi(getenv("HIGHWATER_DOUBLE_HIP_VERSION") ?: "70100001");
  return OK;
}

hipError_t hipDriverGetVersion(int *version) {
  *version = 70100002;
  return OK;
}

hipError_t hipGetDeviceCount(int *count) {
  ENTER;
  *count = visible_count;
  return OK;
}

hipError_t hipGetDevice(int *ordinal) {
  count_call(__func__);
  *ordinal = current;
  return OK;
}

// The current device is the thread's own, so this takes no lock. The runtime must have been started.
hipError_t hipSetDevice(int ordinal) {
  count_call(__func__);
  if (ordinal < 0 || ordinal >= visible_count) return kept(INVALID_DEVICE);
  current = ordinal;
  return OK;
}

hipError_t hipDeviceGetName(char *name, int len, hipDevice_t device) {
  ENTER_DEVICE(device);
  snprintf(name, len, "HIP test double %d", card->slot);
  return OK;
}

// Neither the UUID nor the address is one of the CUDA double's, so that they pass for other cards.
hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device) {
  ENTER_DEVICE(device);
  card_uuid(card, true, uuid);
  uuid->bytes[1] = 0x41;
  return OK;
}

hipError_t hipDeviceGetPCIBusId(char *text, int len, int device) {
  ENTER_DEVICE(device);
  card_address(card, text, len);
  text[3] = '1';
  return OK;
}

hipError_t hipDeviceTotalMem(size_t *bytes, hipDevice_t device) {
  ENTER_DEVICE(device);
  *bytes = card->total;
  return OK;
}

// No two figures are equal where they need not be, so that a mix-up shows.
static int attribute_of(const Card *card, hipDeviceAttribute_t attribute) {
  if ((int)attribute == ATTRIBUTE_MAPS_PAGES) return !(card->quirks & UNPAGED);
  switch (attribute) {
    case hipDeviceAttributeMaxThreadsPerBlock: return 1024;
    case hipDeviceAttributeMaxBlockDimX: return 1024;
    case hipDeviceAttributeMaxBlockDimY: return 512;
    case hipDeviceAttributeMaxBlockDimZ: return 128;
    case hipDeviceAttributeMaxSharedMemoryPerBlock: return 65536;
    case hipDeviceAttributeMaxRegistersPerBlock: return 131072;
    case hipDeviceAttributeWarpSize: return 64;
    case hipDeviceAttributeClockRate: return 2100000;
    case hipDeviceAttributeMultiprocessorCount: return 304;
    case hipDeviceAttributeL2CacheSize: return 4 * MIB;
    case hipDeviceAttributeTexturePitchAlignment: return 256;
    case hipDeviceAttributeComputeCapabilityMajor: return 9;
    case hipDeviceAttributeComputeCapabilityMinor: return 4;
    case hipDeviceAttributeIntegrated: return !!(card->quirks & INTEGRATED);
    default: return 0;
  }
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t attribute, int device) {
  ENTER_DEVICE(device);
  *value = attribute_of(card, attribute);
  return OK;
}

// From ROCm 6 on, the header gives these names to a new layout, and the old symbol keeps the old one.
#ifdef hipGetDeviceProperties
#include <hip/hip_deprecated.h>
#undef hipGetDeviceProperties
#undef hipDeviceProp_t
#define hipDeviceProp_t hipDeviceProp_tR0000
#endif
hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int device) {
  ENTER_DEVICE(device);
  *properties = (hipDeviceProp_t){.totalGlobalMem = card->total, .gcnArchName = "gfx942:sramecc+:xnack-"};
  return OK;
}

hipError_t hipMemGetInfo(size_t *free, size_t *total) {
  ENTER_DEVICE(current);
  *free = free_bytes(card);
  *total = card->total;
  return OK;
}

hipError_t hipMalloc(void **pointer, size_t bytes) {
  ENTER_DEVICE(current);
  TRY(kept(check_capture()));
  uint64_t address = 0;
  int status = bytes ? allocate(card, bytes, &address) : OK;
  *pointer = (void *)address;
  return kept(status);
}

hipError_t hipFree(void *pointer) {
  ENTER;
  TRY(kept(check_capture()));
  return kept(pointer ? release((uintptr_t)pointer) : OK);
}

hipError_t hipHostMalloc(void **pointer, size_t bytes, unsigned flags) {
  ENTER;
  TRY(kept(check_capture()));
  return kept(flags > 7 ? INVALID_VALUE : pin(bytes, pointer));
}

hipError_t hipHostFree(void *pointer) {
  ENTER;
  TRY(kept(check_capture()));
  return kept(unpin(pointer));
}

// The source became const in ROCm 7.
#if HIP_VERSION_MAJOR >= 7
#define SOURCE const void *
#else
#define SOURCE void *
#endif
// HIP documents a copy as synchronous unless its `host` side is pinned.
static int copy_with_host(Stream *stream, Work work, const void *host) {
  return submit(stream, work, NULL) ?: is_pinned(host) || is_captured(stream) ? OK : sync_stream(stream);
}

hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t dst, SOURCE src, size_t bytes, hipStream_t handle) {
  ENTER_STREAM(handle);
  return kept(copy_with_host(stream, (Work){(uintptr_t)dst, (uintptr_t)src, bytes, .from_host = true}, src));
}

hipError_t hipMemcpyDtoHAsync(void *dst, hipDeviceptr_t src, size_t bytes, hipStream_t handle) {
  ENTER_STREAM(handle);
  return kept(copy_with_host(stream, (Work){(uintptr_t)dst, (uintptr_t)src, bytes, .to_host = true}, dst));
}

hipError_t hipMemcpyDtoDAsync(hipDeviceptr_t dst, hipDeviceptr_t src, size_t bytes, hipStream_t handle) {
  ENTER_STREAM(handle);
  return kept(submit(stream, (Work){.dst = (uintptr_t)dst, .src = (uintptr_t)src, .bytes = bytes}, NULL));
}

hipError_t hipMemcpyPeerAsync(void *dst, int dst_device, const void *src, int src_device, size_t bytes,
                              hipStream_t handle) {
  ENTER_STREAM(handle);
  Card *to, *from;
  TRY(kept(find_card(dst_device, &to) ?: find_card(src_device, &from)));
  if (!can_reach(to, (uintptr_t)dst, bytes)) return kept(INVALID_VALUE);
  // Both cards take part in the copy, and pages are open only to those that were given access.
  if (has_one_page_size((uintptr_t)src) && !can_reach(to, (uintptr_t)src, bytes)) return kept(UNKNOWN);
  if (has_one_page_size((uintptr_t)dst) && !can_reach(from, (uintptr_t)dst, bytes)) return kept(UNKNOWN);
  return kept(submit(stream, (Work){.dst = (uintptr_t)dst, .src = (uintptr_t)src, .bytes = bytes}, from));
}

hipError_t hipMemsetD8Async(hipDeviceptr_t dst, unsigned char value, size_t bytes, hipStream_t handle) {
  ENTER_STREAM(handle);
  return kept(submit(stream, (Work){.dst = (uintptr_t)dst, .bytes = bytes, .is_fill = true, .value = value}, NULL));
}

hipError_t hipDeviceSynchronize(void) {
  ENTER_DEVICE(current);
  return sync_card(card);
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
  ENTER_DEVICE(current);
  if (flags > hipStreamNonBlocking) return kept(INVALID_VALUE);
  *stream = (hipStream_t)create_stream(card);
  return OK;
}

hipError_t hipStreamDestroy(hipStream_t stream) {
  ENTER;
  return kept(destroy_stream(stream));
}

hipError_t hipStreamSynchronize(hipStream_t handle) {
  ENTER_STREAM(handle);
  TRY(kept(check_capture()));
  return sync_stream(stream);
}

hipError_t hipStreamQuery(hipStream_t handle) {
  ENTER_STREAM(handle);
  return query_stream(stream);
}

hipError_t hipStreamWaitEvent(hipStream_t handle, hipEvent_t event, unsigned flags) {
  ENTER_STREAM(handle);
  expect_stream_of((Event *)event);
  return kept(flags ? INVALID_VALUE : wait_event(stream, (Event *)event));
}

hipError_t hipStreamBeginCapture(hipStream_t handle, hipStreamCaptureMode mode) {
  ENTER;
  check_handle("stream", handle);
  return kept(begin_capture((Stream *)handle, mode));
}

hipError_t hipStreamIsCapturing(hipStream_t handle, hipStreamCaptureStatus *status) {
  ENTER_STREAM(handle);
  *status = is_captured(stream) ? hipStreamCaptureStatusActive : hipStreamCaptureStatusNone;
  return OK;
}

hipError_t hipStreamEndCapture(hipStream_t handle, hipGraph_t *graph) {
  ENTER;
  check_handle("stream", handle);
  return kept(end_capture((Stream *)handle, (Graph **)graph));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  count_call(__func__);
  return kept(exchange_capture_mode((int *)mode));
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  ENTER_DEVICE(current);
  if (flags > 7) return kept(INVALID_VALUE);
  *event = (hipEvent_t)create_event(card);
  return OK;
}

hipError_t hipEventDestroy(hipEvent_t event) {
  ENTER;
  return destroy_event((Event *)event);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t handle) {
  ENTER_STREAM(handle);
  return kept(record_event((Event *)event, stream));
}

// The runtime reads the event's stream, to see whether it is being captured.
hipError_t hipEventQuery(hipEvent_t event) {
  ENTER;
  expect_stream_of((Event *)event);
  TRY(kept(check_capture()));
  return query_event((Event *)event);
}

hipError_t hipEventSynchronize(hipEvent_t event) {
  ENTER;
  expect_stream_of((Event *)event);
  TRY(kept(check_capture()));
  return sync_event((Event *)event);
}
