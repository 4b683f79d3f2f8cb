// The CUDA test double: virtual memory.
#include <stdlib.h>

#include "cuda_double.h"

static int card_at(CUmemLocation location, Card **card) {
  if (location.type != CU_MEM_LOCATION_TYPE_DEVICE) return INVALID_VALUE;
  TRY(find_card(location.id, card));
  return (*card)->quirks & UNPAGED ? NOT_SUPPORTED : OK;
}

static int card_for(const CUmemAllocationProp *properties, Card **card) {
  if (properties->type != CU_MEM_ALLOCATION_TYPE_PINNED || properties->win32HandleMetaData) return INVALID_VALUE;
  TRY(card_at(properties->location, card));
  if (properties->requestedHandleTypes & ~CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) return NOT_SUPPORTED;
  if (properties->requestedHandleTypes && (*card)->quirks & UNSHARED) return NOT_SUPPORTED;
  if (!properties->allocFlags.gpuDirectRDMACapable) return OK;
  return (*card)->quirks & UNLINKED ? INVALID_DEVICE : (*card)->quirks & NO_RDMA_CREATE ? UNKNOWN : OK;
}

static size_t address_space_bytes(void) {
  const char *configured = getenv("HIGHWATER_DOUBLE_CUDA_ADDRESSES");
  return configured ? strtoull(configured, NULL, 10) * MIB : (size_t)1 << 47;
}

CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags option) {
  ENTER;
  Card *card;
  TRY(option > CU_MEM_ALLOC_GRANULARITY_RECOMMENDED ? INVALID_VALUE : card_for(properties, &card));
  *bytes = GRAIN;
  return OK;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  ENTER;
  if (flags || alignment & (alignment - 1) || hint % GRAIN) return INVALID_VALUE;
  if (alignment > GRAIN) return NOT_SUPPORTED;
  Card *card;
  if (current_card(&card) == OK && card->quirks & UNRESERVABLE) return NOT_SUPPORTED;
  uint64_t start;
  TRY(reserve(bytes, address_space_bytes(), &start));
  *address = start;
  return OK;
}

CUresult cuMemAddressFree(CUdeviceptr address, size_t bytes) {
  ENTER;
  return unreserve(address, bytes);
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes, const CUmemAllocationProp *properties,
                     unsigned long long flags) {
  ENTER;
  Card *card;
  Page *page;
  TRY(flags ? INVALID_VALUE : card_for(properties, &card));
  TRY(create_page(card, bytes, properties->allocFlags.gpuDirectRDMACapable, &page));
  if (properties->requestedHandleTypes) allow_export(page);
  *handle = (uintptr_t)page;
  return OK;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *address) {
  ENTER;
  Extent extent;
  if (find_extent((uintptr_t)address, &extent) || !extent.page) return INVALID_VALUE;
  retain_page(extent.page);
  *handle = (uintptr_t)extent.page;
  return OK;
}

CUresult cuMemGetAllocationPropertiesFromHandle(CUmemAllocationProp *properties, CUmemGenericAllocationHandle page) {
  ENTER;
  Card *card;
  bool is_exportable, is_rdma;
  describe_page((Page *)page, &card, &is_exportable, &is_rdma);
  *properties = (CUmemAllocationProp){
      .type = CU_MEM_ALLOCATION_TYPE_PINNED,
      .requestedHandleTypes = is_exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE,
      .location = {CU_MEM_LOCATION_TYPE_DEVICE, card->ordinal},
      .allocFlags.gpuDirectRDMACapable = is_rdma,
  };
  return OK;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle page) {
  ENTER;
  return release_page((Page *)page);
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t offset, CUmemGenericAllocationHandle page,
                  unsigned long long flags) {
  ENTER;
  return flags ? INVALID_VALUE : offset ? NOT_SUPPORTED : map(address, bytes, (Page *)page);
}

CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
  ENTER;
  return unmap(address, bytes);
}

CUresult cuMemSetAccess(CUdeviceptr address, size_t bytes, const CUmemAccessDesc *access, size_t count) {
  ENTER;
  if (!count) return INVALID_VALUE;
  for (size_t i = 0; i < count; i++) {
    Card *card;
    if (access[i].flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE) return NOT_SUPPORTED;
    TRY(card_at(access[i].location, &card));
    TRY(grant(address, bytes, card));
  }
  return OK;
}
