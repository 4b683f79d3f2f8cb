// The CUDA test double: memory, copies, streams and events.
#include <stdlib.h>
#include <string.h>

#include "cuda_double.h"

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  ENTER_CONTEXT;
  *free = free_bytes(card);
  *total = card->total;
  return OK;
}

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  ENTER_CONTEXT;
  TRY(check_capture());
  uint64_t start;
  TRY(allocate(card, bytes, &start));
  *address = start;
  return OK;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER_CONTEXT;
  TRY(check_capture());
  return release(address);
}

CUresult cuMemHostAlloc(void **start, size_t bytes, unsigned flags) {
  ENTER_CONTEXT;
  TRY(check_capture());
  return flags > 7 ? INVALID_VALUE : pin(bytes, start);
}

CUresult cuMemFreeHost(void *start) {
  ENTER_CONTEXT;
  TRY(check_capture());
  return unpin(start);
}

CUresult cuMemHostRegister(void *start, size_t bytes, unsigned flags) {
  ENTER_CONTEXT;
  TRY(check_capture());
  return flags > 15 ? INVALID_VALUE : pin_in_place(start, bytes);
}

CUresult cuMemHostUnregister(void *start) {
  ENTER_CONTEXT;
  TRY(check_capture());
  return unpin_in_place(start);
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *bytes, CUdeviceptr address) {
  ENTER_CONTEXT;
  Extent extent;
  TRY(find_extent(address, &extent));
  if (start) *start = extent.start;
  if (bytes) *bytes = extent.bytes;
  return OK;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER;
  Extent extent = {};
  if (find_extent(address, &extent) && !is_pinned((void *)address)) return INVALID_VALUE;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return *(unsigned *)value = extent.card ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST, OK;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return *(int *)value = extent.card ? extent.card->ordinal : 0, OK;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return *(CUdeviceptr *)value = address, OK;
    default: return NOT_SUPPORTED;
  }
}

// Memory that the driver does not know is no error here, and gives zeros.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *attributes, void **values, CUdeviceptr address) {
  for (unsigned i = 0; i < count; i++) {
    int status = cuPointerGetAttribute(values[i], attributes[i], address);
    if (status != INVALID_VALUE) TRY(status);
    if (status)
      memset(values[i], 0, attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? sizeof address : sizeof(int));
  }
  return OK;
}

// The driver carries a copy to any card's allocation, but not to a page that the stream's card cannot reach.
static const Card *owner_of_allocation(CUdeviceptr address) {
  Extent extent;
  return find_extent(address, &extent) || extent.page ? NULL : extent.card;
}

// The driver copies a pageable source to staging memory before it returns. A graph reads it at each launch.
static int submit_staged(Stream *stream, Work work, const Card *source) {
  if (work.from_host && work.bytes && !is_pinned((void *)work.src) && !is_captured(stream)) {
    work.src = (uintptr_t)memcpy(malloc(work.bytes), (void *)work.src, work.bytes);
    work.owns_src = true;
  }
  int status = submit(stream, work, source);
  if (status && work.owns_src) free((void *)work.src);
  return status;
}

// This has filled a pageable target when it returns, as PyTorch expects.
CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t bytes, CUstream handle) {
  ENTER_STREAM(handle);
  Work work = {dst, src, bytes, !is_on_device(dst), !is_on_device(src), .dst_card = owner_of_allocation(dst)};
  bool waits = work.to_host && !is_pinned((void *)dst);
  if (waits) TRY(check_stream_capture(stream));
  return submit_staged(stream, work, owner_of_allocation(src)) ?: waits ? sync_stream(stream) : OK;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr dst, const void *src, size_t bytes, CUstream handle) {
  ENTER_STREAM(handle);
  return submit_staged(stream, (Work){dst, (uintptr_t)src, bytes, .from_host = true}, NULL);
}

// CUDA says only that a copy to pageable memory might be synchronous, so this one is not.
CUresult cuMemcpyDtoHAsync(void *dst, CUdeviceptr src, size_t bytes, CUstream handle) {
  ENTER_STREAM(handle);
  return submit(stream, (Work){(uintptr_t)dst, src, bytes, .to_host = true}, NULL);
}

CUresult cuMemcpyHtoD(CUdeviceptr dst, const void *src, size_t bytes) {
  ENTER_STREAM(NULL);
  return submit(stream, (Work){dst, (uintptr_t)src, bytes, .from_host = true}, NULL) ?: sync_stream(stream);
}

CUresult cuMemcpyDtoH(void *dst, CUdeviceptr src, size_t bytes) {
  ENTER_STREAM(NULL);
  return submit(stream, (Work){(uintptr_t)dst, src, bytes, .to_host = true}, NULL) ?: sync_stream(stream);
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dst, CUdeviceptr src, size_t bytes, CUstream handle) {
  ENTER_STREAM(handle);
  return submit(stream, (Work){.dst = dst, .src = src, .bytes = bytes}, NULL);
}

CUresult cuMemcpyPeerAsync(CUdeviceptr dst, CUcontext dst_context, CUdeviceptr src, CUcontext src_context, size_t bytes,
                           CUstream handle) {
  ENTER_STREAM(handle);
  Work work = {.dst = dst, .src = src, .bytes = bytes, .dst_card = dst_context->card};
  return submit(stream, work, src_context->card);
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t bytes, CUstream handle) {
  ENTER_STREAM(handle);
  return submit(stream, (Work){.dst = dst, .bytes = bytes, .is_fill = true, .value = value}, NULL);
}

CUresult cuCtxSynchronize(void) {
  ENTER_CONTEXT;
  return check_card_capture(card) ?: check_capture() ?: sync_card(card);
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
  ENTER_CONTEXT;
  if (flags > CU_STREAM_NON_BLOCKING) return INVALID_VALUE;
  Stream *stream = create_stream(card);
  CUcontext context = current_context();
  *traits_of(stream) = (Traits){.is_blocking = !flags, .green_context = context->is_green ? context : NULL};
  *handle = (CUstream)stream;
  return OK;
}

CUresult cuStreamCreateWithPriority(CUstream *handle, unsigned flags, int priority) {
  TRY(cuStreamCreate(handle, flags));
  traits_of((Stream *)*handle)->priority = priority > 0 ? 0 : priority < TOP_PRIORITY ? TOP_PRIORITY : priority;
  return OK;
}

CUresult cuStreamGetPriority(CUstream handle, int *priority) {
  ENTER_ANY_STREAM(handle);
  *priority = traits_of(stream)->priority;
  return OK;
}

CUresult cuStreamGetFlags(CUstream handle, unsigned *flags) {
  ENTER_ANY_STREAM(handle);
  *flags = traits_of(stream)->is_blocking ? CU_STREAM_DEFAULT : CU_STREAM_NON_BLOCKING;
  return OK;
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER;
  return destroy_stream(stream);
}

CUresult cuStreamSynchronize(CUstream handle) {
  ENTER_ANY_STREAM(handle);
  return check_stream_capture(stream) ?: check_capture() ?: sync_stream(stream);
}

CUresult cuStreamQuery(CUstream handle) {
  ENTER_ANY_STREAM(handle);
  return check_stream_capture(stream) ?: check_capture() ?: query_stream(stream);
}

// Keeps the stream busy, however often it is polled, until `double_release`.
int double_hold(CUstream handle) {
  ENTER_ANY_STREAM(handle);
  return hold_stream(stream);
}

int double_release(CUstream handle) {
  ENTER;
  release_stream(handle);
  return OK;
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  ENTER_STREAM(handle);
  return flags ? INVALID_VALUE : wait_event(stream, (Event *)event);
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  ENTER_CONTEXT;
  if (flags > 7 || (flags & CU_EVENT_INTERPROCESS && !(flags & CU_EVENT_DISABLE_TIMING))) return INVALID_VALUE;
  *event = (CUevent)create_event(card);
  if (flags & CU_EVENT_INTERPROCESS) share_event((Event *)*event);
  return OK;
}

CUresult cuEventDestroy(CUevent event) {
  ENTER;
  return destroy_event((Event *)event);
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  ENTER_STREAM(handle);
  return record_event((Event *)event, stream);
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent event) {
  ENTER;
  if (context->card->quirks & NO_CTX_EVENT) return NOT_SUPPORTED;
  TRY(check_card_capture(context->card));
  Stream *follower = follow_card(context->card);
  int status = record_event((Event *)event, follower);
  destroy_stream(follower);
  return status;
}

CUresult cuEventQuery(CUevent event) {
  ENTER;
  return query_event((Event *)event);
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER;
  return sync_event((Event *)event);
}
