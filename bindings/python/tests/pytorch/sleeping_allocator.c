// A pluggable allocator that can give its memory back and keep its addresses, as vLLM's sleep mode does.
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

// The parts of cuda.h that it needs.
enum { PINNED = 1, DEVICE = 1, READ_WRITE = 3 };
typedef struct {
  int type, handle_types, location_type, device;
  uint64_t rest[2];
} Properties;
typedef struct {
  int location_type, device, flags;
} Access;
int cuCtxSynchronize(void);
int cuMemAddressReserve(uint64_t *address, size_t bytes, size_t alignment, uint64_t hint, uint64_t flags);
int cuMemAddressFree(uint64_t address, size_t bytes);
int cuMemCreate(uint64_t *page, size_t bytes, const Properties *properties, uint64_t flags);
int cuMemRelease(uint64_t page);
int cuMemMap(uint64_t address, size_t bytes, size_t offset, uint64_t page, uint64_t flags);
int cuMemUnmap(uint64_t address, size_t bytes);
int cuMemSetAccess(uint64_t address, size_t bytes, const Access *access, size_t count);

#define GRAIN ((size_t)2 << 20)

typedef struct Segment {
  uint64_t address, page;
  size_t bytes;
  int device;
  struct Segment *next;
} Segment;

static Segment *segments;

static void back(Segment *segment) {
  if (cuMemCreate(&segment->page, segment->bytes, &(Properties){PINNED, 0, DEVICE, segment->device, {0}}, 0) ||
      cuMemMap(segment->address, segment->bytes, 0, segment->page, 0) ||
      cuMemSetAccess(segment->address, segment->bytes, &(Access){DEVICE, segment->device, READ_WRITE}, 1))
    abort();
}

static void unback(Segment *segment) {
  if (cuCtxSynchronize() || cuMemUnmap(segment->address, segment->bytes) || cuMemRelease(segment->page)) abort();
}

void *sleeping_alloc(size_t bytes, int device, void *stream) {
  Segment *segment = malloc(sizeof *segment);
  *segment = (Segment){.bytes = (bytes + GRAIN - 1) / GRAIN * GRAIN, .device = device, .next = segments};
  if (cuMemAddressReserve(&segment->address, segment->bytes, 0, 0, 0)) abort();
  back(segments = segment);
  return (void *)segment->address;
}

void sleeping_free(void *address, size_t bytes, int device, void *stream) {
  Segment **link = &segments;
  while (*link && (*link)->address != (uint64_t)address) link = &(*link)->next;
  Segment *segment = *link;
  if (!segment) abort();
  *link = segment->next;
  unback(segment);
  if (cuMemAddressFree(segment->address, segment->bytes)) abort();
  free(segment);
}

void fall_asleep(void) {
  for (Segment *segment = segments; segment; segment = segment->next) unback(segment);
}

void wake_up(void) {
  for (Segment *segment = segments; segment; segment = segment->next) back(segment);
}

int owns(uint64_t address) {
  for (Segment *segment = segments; segment; segment = segment->next)
    if (address - segment->address < segment->bytes) return 1;
  return 0;
}

int is_empty(void) { return !segments; }
