// Allocations, pinned memory and pages.
//
// Device addresses lie beyond the host's, so reading one on the host faults, and none is given twice,
// so a stale one is always noticed. The memory behind them is committed only as it is touched.
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "model.h"

#define ADDRESS_SPACE ((size_t)1 << 47)
#define MAX_PINNED ((size_t)8 << 30)

// A grain that small allocations share. It goes back to the card with the last of them.
typedef struct Slab {
  size_t used;
  struct Slab *next;
} Slab;

struct Page {
  Card *card;
  size_t bytes;
  char *memory;
  int references;  // its mappings, and its handle until that is released
};

typedef struct Region {
  uint64_t start;
  size_t bytes;
  char *memory;
  Card *card;
  Slab *slab;       // of a small allocation
  Page *page;       // of a mapping
  unsigned access;  // of a mapping: a bit for each slot
} Region;

// Search trees of regions. `backed` holds allocations and mappings.
static void *backed, *reserved, *pinned;
static size_t pinned_bytes;

static size_t round_up(size_t bytes, size_t unit) { return (bytes + unit - 1) / unit * unit; }

// Regions that overlap are equal.
static int compare(const void *left, const void *right) {
  const Region *a = left, *b = right;
  return a->start + a->bytes <= b->start ? -1 : b->start + b->bytes <= a->start;
}

static Region *overlapping(void **tree, uint64_t start, size_t bytes) {
  Region **found = tfind(&(Region){.start = start, .bytes = bytes}, tree, compare);
  return found ? *found : NULL;
}

static void add(void **tree, Region region) {
  tsearch(memcpy(malloc(sizeof region), &region, sizeof region), tree, compare);
}

static void discard(void **tree, Region *region) {
  tdelete(region, tree, compare);
  free(region);
}

static uint64_t new_addresses(size_t bytes, size_t alignment) {
  static uint64_t next = (uint64_t)1 << 48;
  uint64_t start = round_up(next, alignment);
  next = start + bytes;
  return start;
}

static char *commit(size_t bytes) {
  char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) misuse("the host cannot back %zu bytes", bytes);
  return memory;
}

static int take(Card *card, size_t bytes) {
  if (bytes > card->total - card->used) return OUT_OF_MEMORY;
  card->used += bytes;
  return OK;
}

static int take_from_slab(Card *card, size_t bytes, Slab **slab) {
  for (*slab = card->slabs; *slab && (*slab)->used + bytes > GRAIN;) *slab = (*slab)->next;
  if (!*slab) {
    TRY(take(card, GRAIN));
    *slab = calloc(1, sizeof **slab);
    (*slab)->next = card->slabs;
    card->slabs = *slab;
  }
  (*slab)->used += bytes;
  return OK;
}

static void give_to_slab(Card *card, size_t bytes, Slab *slab) {
  if ((slab->used -= bytes)) return;
  Slab **link = &card->slabs;
  while (*link != slab) link = &(*link)->next;
  *link = slab->next;
  free(slab);
  card->used -= GRAIN;
}

int allocate(Card *card, size_t bytes, uint64_t *address) {
  if (!bytes) return INVALID_VALUE;
  if (bytes > card->total) return OUT_OF_MEMORY;
  Slab *slab = NULL;
  TRY(bytes <= MIB ? take_from_slab(card, round_up(bytes, 512), &slab) : take(card, round_up(bytes, GRAIN)));
  // Not zero, so that a missing fill shows.
  char *memory = memset(commit(bytes), 0xa5, bytes < 4096 ? bytes : 4096);
  *address = new_addresses(bytes, slab ? 512 : GRAIN);
  add(&backed, (Region){.start = *address, .bytes = bytes, .memory = memory, .card = card, .slab = slab});
  return OK;
}

int release(uint64_t address) {
  Region *region = overlapping(&backed, address, 1);
  if (!region || region->page || region->start != address) return INVALID_VALUE;
  sync_card(region->card);
  expect_idle("freed", address, region->bytes);
  if (region->slab)
    give_to_slab(region->card, round_up(region->bytes, 512), region->slab);
  else
    region->card->used -= round_up(region->bytes, GRAIN);
  munmap(region->memory, region->bytes);
  discard(&backed, region);
  return OK;
}

int pin(size_t bytes, void **start) {
  if (!bytes) return INVALID_VALUE;
  if (bytes > MAX_PINNED - pinned_bytes) return OUT_OF_MEMORY;
  pinned_bytes += bytes;
  *start = commit(bytes);
  add(&pinned, (Region){.start = (uintptr_t)*start, .bytes = bytes});
  return OK;
}

int unpin(void *start) {
  Region *region = overlapping(&pinned, (uintptr_t)start, 1);
  if (!region || region->start != (uintptr_t)start) return INVALID_VALUE;
  expect_idle("unpinned", region->start, region->bytes);
  pinned_bytes -= region->bytes;
  munmap(start, region->bytes);
  discard(&pinned, region);
  return OK;
}

int reserve(size_t bytes, uint64_t *address) {
  if (!bytes || bytes % GRAIN) return INVALID_VALUE;
  if (bytes > ADDRESS_SPACE) return OUT_OF_MEMORY;
  *address = new_addresses(bytes, GRAIN);
  add(&reserved, (Region){.start = *address, .bytes = bytes});
  return OK;
}

int unreserve(uint64_t address, size_t bytes) {
  Region *range = overlapping(&reserved, address, 1);
  if (!range || range->start != address || range->bytes != bytes) return INVALID_VALUE;
  if (overlapping(&backed, address, bytes)) return INVALID_VALUE;
  discard(&reserved, range);
  return OK;
}

int create_page(Card *card, size_t bytes, Page **page) {
  if (!bytes || bytes % GRAIN) return INVALID_VALUE;
  TRY(take(card, bytes));
  *page = new_handle("page", sizeof **page);
  **page = (Page){.card = card, .bytes = bytes, .memory = commit(bytes), .references = 1};
  return OK;
}

static void let_go(Page *page) {
  if (--page->references) return;
  page->card->used -= page->bytes;
  munmap(page->memory, page->bytes);
  free(page);
}

int release_page(Page *page) {
  check_handle("page", page);
  retire_handle(page);
  let_go(page);
  return OK;
}

int map(uint64_t address, size_t bytes, Page *page) {
  check_handle("page", page);
  Region *range = overlapping(&reserved, address, 1);
  if (!bytes || (address | bytes) % GRAIN || bytes > page->bytes) return INVALID_VALUE;
  if (!range || address + bytes > range->start + range->bytes) return INVALID_VALUE;
  if (overlapping(&backed, address, bytes)) return INVALID_VALUE;
  if (bytes < page->bytes) return NOT_SUPPORTED;
  page->references++;
  add(&backed, (Region){.start = address, .bytes = bytes, .memory = page->memory, .card = page->card, .page = page});
  return OK;
}

// Whether the range is a run of whole mappings.
static bool is_mapped(uint64_t address, size_t bytes) {
  uint64_t at = address;
  while (at < address + bytes) {
    Region *region = overlapping(&backed, at, 1);
    if (!region || !region->page || region->start != at) return false;
    at += region->bytes;
  }
  return bytes && at == address + bytes;
}

int unmap(uint64_t address, size_t bytes) {
  if (!is_mapped(address, bytes)) return INVALID_VALUE;
  expect_idle("unmapped", address, bytes);
  for (Region *region; (region = overlapping(&backed, address, bytes));) {
    let_go(region->page);
    discard(&backed, region);
  }
  return OK;
}

int grant(uint64_t address, size_t bytes, const Card *card) {
  if (!is_mapped(address, bytes)) return INVALID_VALUE;
  for (uint64_t at = address; at < address + bytes;) {
    Region *region = overlapping(&backed, at, 1);
    if (region->card != card && (region->card->quirks | card->quirks) & (UNLINKED | MIG)) return INVALID_DEVICE;
    region->access |= 1u << card->slot;
    at += region->bytes;
  }
  return OK;
}

bool can_reach(const Card *card, uint64_t address, size_t bytes) {
  for (uint64_t at = address; at < address + bytes;) {
    Region *region = overlapping(&backed, at, 1);
    if (!region) return false;
    unsigned access = region->page ? region->access : region->card->peers | 1u << region->card->slot;
    if (!(access >> card->slot & 1)) return false;
    at = region->start + region->bytes;
    // A copy may cross pages, but not allocations.
    if (!region->page) return address >= region->start && address + bytes <= at;
  }
  return true;
}

char *resolve(uint64_t address, size_t *bytes) {
  Region *region = overlapping(&backed, address, 1);
  if (!region) misuse("queued work touched %#lx, which is freed or unmapped", address);
  size_t offset = address - region->start;
  if (*bytes > region->bytes - offset) *bytes = region->bytes - offset;
  return region->memory + offset;
}
