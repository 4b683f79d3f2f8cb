// The NVML test double. It reads the CUDA double's cards, hidden ones too, and numbers them backwards.
#include <nvml.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "cuda_double.h"

// What the driver keeps of a card, which NVML's total includes and CUDA's does not.
static size_t reserved_bytes(const Card *card) { return card->total / 32; }

struct nvmlDevice_st {
  const Card *card;
  bool is_slice;
};

static struct nvmlDevice_st wholes[MAX_CARDS], slices[MAX_CARDS];
static int starts;

#define ENTER_NVML \
  LOCK;            \
  TRY(fault_ ?: starts ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED)

static void uuid_of(nvmlDevice_t device, char *text) {
  unsigned char bytes[16];
  card_uuid(device->card, !device->is_slice, bytes);
  text += sprintf(text, device->is_slice ? "MIG" : "GPU");
  for (int i = 0; i < 16; i++) {
    bool starts_group = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    text += sprintf(text, "%s%02x", starts_group ? "-" : "", bytes[i]);
  }
}

static nvmlReturn_t give(nvmlDevice_t device, nvmlDevice_t *out) {
  if (device->card->quirks & LOST) return NVML_ERROR_GPU_IS_LOST;
  *out = device;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlInit(void) {
  LOCK;
  TRY(fault_);
  configure_cuda();
  for (int slot = 0; slot < card_count; slot++) {
    wholes[slot] = (struct nvmlDevice_st){&cards[slot], false};
    slices[slot] = (struct nvmlDevice_st){&cards[slot], true};
  }
  starts++;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlShutdown(void) {
  ENTER_NVML;
  starts--;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetDriverVersion(char *version, unsigned len) {
  ENTER_NVML;
  snprintf(version, len, "580.0.0");
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCount(unsigned *count) {
  ENTER_NVML;
  *count = card_count;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex(unsigned index, nvmlDevice_t *device) {
  ENTER_NVML;
  return index < (unsigned)card_count ? give(&wholes[card_count - 1 - index], device) : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
  ENTER_NVML;
  for (int slot = card_count - 1; slot >= 0; slot--) {
    nvmlDevice_t candidate = cards[slot].quirks & MIG && !strncmp(uuid, "MIG", 3) ? &slices[slot] : &wholes[slot];
    char text[NVML_DEVICE_UUID_V2_BUFFER_SIZE];
    uuid_of(candidate, text);
    if (!strcmp(text, uuid)) return give(candidate, device);
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *address, nvmlDevice_t *device) {
  ENTER_NVML;
  // The domain may have eight digits.
  if (!strncmp(address, "00000000:", 9)) address += 4;
  for (int slot = 0; slot < card_count; slot++) {
    char text[NVML_DEVICE_PCI_BUS_ID_BUFFER_SIZE];
    card_address(&cards[slot], text, sizeof text);
    if (!strcasecmp(text, address)) return give(&wholes[slot], device);
  }
  return NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned len) {
  ENTER_NVML;
  if (len < 41) return NVML_ERROR_INSUFFICIENT_SIZE;
  uuid_of(device, uuid);
  return NVML_SUCCESS;
}

static nvmlReturn_t read_memory(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
  const Card *card = device->card;
  if (card->quirks & DENIED) return NVML_ERROR_NO_PERMISSION;
  if (card->quirks & INTEGRATED) return NVML_ERROR_NOT_SUPPORTED;
  size_t other_slices = card->quirks & MIG && !device->is_slice ? 3 * card->total : 0;
  memory->reserved = reserved_bytes(card);
  memory->total = card->total + other_slices + memory->reserved;
  // NVML knows nothing of a client's limit.
  memory->free = (card->limit ? card->total - card->used : free_bytes(card)) + other_slices;
  memory->used = card->used;
  return NVML_SUCCESS;
}

// The first version counts what the driver keeps as used.
nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
  ENTER_NVML;
  nvmlMemory_v2_t second;
  TRY(read_memory(device, &second));
  *memory = (nvmlMemory_t){.total = second.total, .free = second.free, .used = second.used + second.reserved};
  return NVML_SUCCESS;
}

// This process is in the compute list while it holds anything.
static nvmlReturn_t list(nvmlDevice_t device, char kind, unsigned *count, void *infos, size_t stride) {
  const Card *card = device->card;
  if (!count || (*count && !infos)) return NVML_ERROR_INVALID_ARGUMENT;
  if (card->quirks & DENIED) return NVML_ERROR_NO_PERMISSION;
  Neighbour own = {card->slot, "c", getpid(), card->used - card->others};
  unsigned room = *count, instance = card->quirks & MIG ? 0 : ~0u;
  *count = 0;
  for (int i = own.bytes ? -1 : 0; i < neighbour_count; i++) {
    const Neighbour *process = i < 0 ? &own : &neighbours[i];
    if (process->slot != card->slot || !strchr(process->lists, kind)) continue;
    unsigned long long bytes = card->quirks & UNSIZED ? (unsigned long long)NVML_VALUE_NOT_AVAILABLE : process->bytes;
    nvmlProcessInfo_t info = {process->pid, bytes, instance, instance};
    if (*count < room) memcpy((char *)infos + *count * stride, &info, sizeof info);
    ++*count;
  }
  return *count > room ? NVML_ERROR_INSUFFICIENT_SIZE : NVML_SUCCESS;
}

// PyTorch looks these up before it maps pages or reports a lack of memory. The first lists nothing.
#undef nvmlDeviceGetComputeRunningProcesses
nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t, unsigned *count, nvmlProcessInfo_v1_t *) {
  ENTER_NVML;
  *count = 0;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlSystemGetCudaDriverVersion_v2(int *version) { return cuDriverGetVersion(version); }

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t, unsigned, nvmlIntNvLinkDeviceType_t *) {
  return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo(nvmlDevice_t, unsigned, nvmlPciInfo_t *) {
  return NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetGpuFabricInfoV(nvmlDevice_t, nvmlGpuFabricInfoV_t *info) {
  ENTER_NVML;
  info->state = NVML_GPU_FABRIC_STATE_NOT_SUPPORTED;
  return NVML_SUCCESS;
}

// On drivers 535.43 to 535.86, the third version's entries had one more field.
#define LIST(name, kind)                                                                    \
  nvmlReturn_t name(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *infos) {       \
    ENTER_NVML;                                                                             \
    return list(device, kind, count, infos, sizeof *infos + (strstr(#name, "_v3") ? 8 : 0)); \
  }

LIST(nvmlDeviceGetComputeRunningProcesses_v2, 'c')
LIST(nvmlDeviceGetGraphicsRunningProcesses_v2, 'g')
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v2, 'm')

#ifndef BEFORE_DRIVER_510
LIST(nvmlDeviceGetComputeRunningProcesses_v3, 'c')
LIST(nvmlDeviceGetGraphicsRunningProcesses_v3, 'g')
LIST(nvmlDeviceGetMPSComputeRunningProcesses_v3, 'm')

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
  ENTER_NVML;
  return memory->version == nvmlMemory_v2 ? read_memory(device, memory) : NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
}
#endif
