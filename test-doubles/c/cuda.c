// The CUDA test double: devices and contexts.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "cuda_double.h"

#define MPS_LIMIT "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"

// What a context took on an H200. A card that is too small for that gives a quarter of itself.
static size_t context_bytes(const Card *card) { return card->total >= 1024 * MIB ? 524 * MIB : card->total / 4; }

bool is_initialized;
static struct CUctx_st primary[MAX_CARDS];
static _Thread_local struct {
  CUcontext contexts[32];
  int depth;
} stack;

Neighbour neighbours[MAX_NEIGHBOURS];
int neighbour_count;

// `text` is like "0:cg:4242:512,1:m:77:64": each one's card, lists, pid and MiB.
static void add_neighbours(const char *text) {
  for (int len; *text; text += len + (text[len] == ',')) {
    if (neighbour_count == MAX_NEIGHBOURS) misuse("there can be at most %d processes", MAX_NEIGHBOURS);
    Neighbour *added = &neighbours[neighbour_count++];
    int fields = sscanf(text, "%d:%3[cgm]:%u:%zu%n", &added->slot, added->lists, &added->pid, &added->bytes, &len);
    if (fields != 4 || added->slot < 0 || added->slot >= card_count) misuse("a process cannot be \"%s\"", text);
    Card *card = &cards[added->slot];
    added->bytes *= MIB;
    if (added->bytes > card->total - card->used) misuse("the processes do not fit on their card");
    card->used += added->bytes, card->others += added->bytes;
  }
}

// `text` is like "0=4G,1=512MB". Unlike the driver, this passes over an entry that names a UUID.
static void limit_client(const char *text) {
  for (; text; text = strchr(text, ',') ? strchr(text, ',') + 1 : NULL) {
    int ordinal;
    size_t count;
    char unit;
    Card *card;
    if (sscanf(text, "%d=%zu%c", &ordinal, &count, &unit) != 3 || find_card(ordinal, &card)) continue;
    if (!(card->quirks & NO_MPS)) card->limit = count * (unit == 'G' ? 1024 * MIB : MIB);
  }
}

void configure_cuda(void) {
  if (card_count) return;
  configure("HIGHWATER_DOUBLE_CUDA", "1536,1280,1024", "CUDA_VISIBLE_DEVICES");
  add_neighbours(getenv("HIGHWATER_DOUBLE_CUDA_PROCESSES") ?: "");
  limit_client(getenv(MPS_LIMIT));
}

CUcontext current_context(void) { return stack.depth ? stack.contexts[stack.depth - 1] : NULL; }

int open_stream(Card *current, CUstream handle, Stream **stream) {
  CUcontext green = traits_of(*stream = find_stream(current, handle))->green_context;
  return green && !green->references ? CUDA_ERROR_CONTEXT_IS_DESTROYED : OK;
}

int current_card(Card **card) {
  CUcontext context = current_context();
  if (!context) return CUDA_ERROR_INVALID_CONTEXT;
  *card = context->card;
  return context->references ? OK : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult cuInit(unsigned flags) {
  LOCK;
  TRY(fault_ ?: flags ? INVALID_VALUE : OK);
  configure_cuda();
  is_initialized = visible_count > 0;
  return is_initialized ? OK : NO_DEVICE;
}

CUresult cuDriverGetVersion(int *version) {
  const char *configured = getenv("HIGHWATER_DOUBLE_CUDA_VERSION");
  *version = configured ? atoi(configured) : CUDA_VERSION;
  return OK;
}

CUresult cuGetErrorName(CUresult error, const char **text) {
  *text = error ? "CUDA_ERROR (test double)" : "CUDA_SUCCESS";
  return OK;
}

CUresult cuGetErrorString(CUresult error, const char **text) { return cuGetErrorName(error, text); }

CUresult cuDeviceGetCount(int *count) {
  ENTER;
  *count = visible_count;
  return OK;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  ENTER_DEVICE(ordinal);
  *device = ordinal;
  return OK;
}

CUresult cuDeviceGetName(char *name, int len, CUdevice device) {
  ENTER_DEVICE(device);
  bool is_slice = (card->quirks & (MIG | DISGUISED)) == MIG;
  snprintf(name, len, "CUDA test double %d%s", card->slot, is_slice ? " MIG 1g" : "");
  return OK;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  ENTER_DEVICE(device);
  card_uuid(card, false, uuid);
  return OK;
}

#undef cuDeviceGetUuid
CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
  ENTER_DEVICE(device);
  card_uuid(card, true, uuid);
  return OK;
}

CUresult cuDeviceGetPCIBusId(char *text, int len, CUdevice device) {
  ENTER_DEVICE(device);
  card_address(card, text, len);
  return OK;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  ENTER_DEVICE(device);
  *bytes = card->total;
  return OK;
}

// No two figures are equal where they need not be, so that a mix-up shows.
static int attribute_of(const Card *card, CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 512;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 233472;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 232448;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 3201000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 6144;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return 0xda + card->slot;
    case CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED: return 1;
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED: return !(card->quirks & (UNPAGED | UNSHARED));
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE: return 1980000;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 60 * MIB;
    case CU_DEVICE_ATTRIBUTE_TEXTURE_PITCH_ALIGNMENT: return 128;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 9;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: return 1;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return !!(card->quirks & INTEGRATED);
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return !(card->quirks & UNPAGED);
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED: return !(card->quirks & UNLINKED);
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES: return !!(card->quirks & UNDERSTATED);
    case CU_DEVICE_ATTRIBUTE_MPS_ENABLED: return getenv(MPS_LIMIT) && !(card->quirks & NO_MPS);
    default: return 0;
  }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  ENTER_DEVICE(device);
  if (attribute < 1 || attribute >= CU_DEVICE_ATTRIBUTE_MAX) return INVALID_VALUE;
  *value = attribute_of(card, attribute);
  return OK;
}

static int retain(CUcontext context, Card *card) {
  if (!context->references) {
    if (context_bytes(card) > room(card)) return OUT_OF_MEMORY;
    card->used += context_bytes(card);
  }
  context->card = card;
  context->references++;
  return OK;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  ENTER_DEVICE(device);
  TRY(retain(&primary[card->slot], card));
  *context = &primary[card->slot];
  return OK;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  ENTER_DEVICE(device);
  if (!primary[card->slot].references) misuse("a primary context was released more often than it was retained");
  if (!--primary[card->slot].references) card->used -= context_bytes(card);
  return OK;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  ENTER_DEVICE(device);
  *flags = 0;
  *is_active = primary[card->slot].references > 0;
  return OK;
}

// The stack is the thread's own, so its calls take no lock and are as cheap as the real ones.
static int push(CUcontext context) {
  if (!context) return INVALID_VALUE;
  if (stack.depth == sizeof stack.contexts / sizeof *stack.contexts) misuse("contexts are pushed and not popped");
  stack.contexts[stack.depth++] = context;
  return OK;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  count_call(__func__);
  return push(context);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  count_call(__func__);
  if (!stack.depth) return CUDA_ERROR_INVALID_CONTEXT;
  stack.depth--;
  if (context) *context = stack.contexts[stack.depth];
  return OK;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  count_call(__func__);
  if (stack.depth) stack.depth--;
  return context ? push(context) : OK;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  count_call(__func__);
  *context = current_context();
  return OK;
}

// Such a context has its own cost, but shares its card's streams and memory, and is never destroyed.
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *parameters, unsigned flags, CUdevice device) {
  ENTER_DEVICE(device);
  if (parameters || flags) return NOT_SUPPORTED;
  *context = new_handle("context", sizeof **context);
  TRY(retain(*context, card));
  return push(*context);
}

CUresult cuCtxGetDevice(CUdevice *device) {
  ENTER_CONTEXT;
  *device = card->ordinal;
  return OK;
}

CUresult cuStreamGetCtx(CUstream handle, CUcontext *context) {
  ENTER_ANY_STREAM(handle);
  bool is_implicit = (uintptr_t)handle <= (uintptr_t)CU_STREAM_PER_THREAD;
  *context =
      is_implicit ? current_context() : traits_of(stream)->green_context ?: &primary[card_of_stream(stream)->slot];
  return OK;
}

static bool are_linked(const Card *a, const Card *b) { return a != b && !((a->quirks | b->quirks) & (UNLINKED | MIG)); }

CUresult cuDeviceCanAccessPeer(int *can, CUdevice device, CUdevice peer) {
  ENTER_DEVICE(device);
  Card *other;
  TRY(find_card(peer, &other));
  *can = are_linked(card, other);
  return OK;
}

CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned flags) {
  ENTER_CONTEXT;
  if (flags) return INVALID_VALUE;
  if (!are_linked(card, peer->card)) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  if (peer->card->peers >> card->slot & 1) return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  peer->card->peers |= 1u << card->slot;
  return OK;
}
