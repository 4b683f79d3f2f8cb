// Allocations, pinned memory and pages.
//
// Device addresses lie beyond the host's, so reading one on the host faults, and none is given twice,
// so a stale one is always noticed. The memory behind them is committed only as it is touched.
#include <fcntl.h>
#include <search.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "model.h"

#define FIRST_ADDRESS ((uint64_t)1 << 48)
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
  int handles, mappings;
  Share share;
  bool is_rdma, is_exportable, is_imported;
  bool is_resident;  // whether the card has given it memory
};

typedef struct Region {
  uint64_t start;
  size_t bytes;
  char *memory;
  Card *card;
  Slab *slab;       // of a small allocation
  Page *page;       // of a mapping
  unsigned access;  // of a mapping: a bit for each slot
  size_t page_bytes;  // of a reservation: the size of its pages, or SIZE_MAX if they differ
  Share share;        // of an allocation that is exported or opened
  uint64_t inode;     // of an opened allocation: its file
  int opens;          // of an opened allocation
  bool is_borrowed;   // of pinned memory that stays the caller's
} Region;

// Search trees of regions. `backed` holds allocations and mappings.
static void *backed, *reserved, *pinned;
static size_t pinned_bytes, reserved_bytes, rdma_pages;

// The addresses that are reserved now, in bytes.
uint64_t double_reserved_bytes(void) { return reserved_bytes; }

// The number of live pages that a network card could reach.
uint64_t double_rdma_pages(void) { return rdma_pages; }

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
  static uint64_t next = FIRST_ADDRESS;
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
  if (bytes > room(card)) return OUT_OF_MEMORY;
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
  if (!region || region->page || region->opens || region->start != address) return INVALID_VALUE;
  sync_card(region->card);
  expect_idle("freed", address, region->bytes);
  if (region->share.label) region->share.label->is_freed = true;
  close_share(region->share);
  if (region->slab)
    give_to_slab(region->card, round_up(region->bytes, 512), region->slab);
  else
    region->card->used -= round_up(region->bytes, GRAIN);
  munmap(region->memory, region->bytes);
  discard(&backed, region);
  return OK;
}

bool is_on_device(uint64_t address) { return address >= FIRST_ADDRESS; }

int find_extent(uint64_t address, Extent *extent) {
  Region *region = overlapping(&backed, address, 1);
  if (!region) return NOT_FOUND;
  *extent = (Extent){region->start, region->bytes, region->card, region->page};
  return OK;
}

// Like the driver, this takes any address within the allocation, and names the whole of it.
int export_allocation(uint64_t address, Ticket *ticket) {
  Region *region = overlapping(&backed, address, 1);
  if (!region || region->page || region->opens) return INVALID_VALUE;
  if (!region->share.label)
    region->share = create_share(SHARED_ALLOCATION, region->card, region->memory, region->bytes);
  *ticket = ticket_for(region->share);
  return OK;
}

typedef struct Search {
  uint64_t inode;
  Region *found;
} Search;

static void match_inode(const void *node, VISIT visit, void *closure) {
  (void)visit;
  Region *region = *(Region *const *)node;
  Search *search = closure;
  if (region->opens && region->inode == search->inode) search->found = region;
}

int open_allocation(const Card *card, Ticket ticket, bool may_be_peer, uint64_t *address) {
  Search search = {.inode = ticket.inode};
  twalk_r(backed, match_inode, &search);
  if (search.found) return search.found->opens++, *address = search.found->start, OK;
  Region region = {.inode = ticket.inode, .opens = 1};
  TRY(redeem(SHARED_ALLOCATION, ticket, &region.share, &region.memory));
  region.card = &cards[region.share.label->slot];
  region.bytes = region.share.label->bytes;
  if (region.card != card && may_be_peer && !((region.card->quirks | card->quirks) & (UNLINKED | MIG)))
    region.card->peers |= 1u << card->slot;
  *address = region.start = new_addresses(region.bytes, GRAIN);
  add(&backed, region);
  return OK;
}

int close_allocation(uint64_t address) {
  Region *region = overlapping(&backed, address, 1);
  if (!region || !region->opens || region->start != address) return INVALID_VALUE;
  sync_card(region->card);
  if (--region->opens) return OK;
  expect_idle("closed", address, region->bytes);
  close_share(region->share);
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
  if (!region || region->is_borrowed || region->start != (uintptr_t)start) return INVALID_VALUE;
  expect_idle("unpinned", region->start, region->bytes);
  pinned_bytes -= region->bytes;
  munmap(start, region->bytes);
  discard(&pinned, region);
  return OK;
}

int pin_in_place(void *start, size_t bytes) {
  if (!start || !bytes) return INVALID_VALUE;
  if (overlapping(&pinned, (uintptr_t)start, bytes)) return ALREADY_PINNED;
  add(&pinned, (Region){.start = (uintptr_t)start, .bytes = bytes, .is_borrowed = true});
  return OK;
}

int unpin_in_place(void *start) {
  Region *region = overlapping(&pinned, (uintptr_t)start, 1);
  if (!region || !region->is_borrowed || region->start != (uintptr_t)start) return NOT_PINNED;
  expect_idle("unpinned", region->start, region->bytes);
  discard(&pinned, region);
  return OK;
}

bool is_pinned(const void *address) { return overlapping(&pinned, (uintptr_t)address, 1); }

int reserve(size_t bytes, size_t limit, uint64_t *address) {
  if (!bytes || bytes % GRAIN) return INVALID_VALUE;
  if (bytes > limit - reserved_bytes) return OUT_OF_MEMORY;
  reserved_bytes += bytes;
  *address = new_addresses(bytes, GRAIN);
  add(&reserved, (Region){.start = *address, .bytes = bytes});
  return OK;
}

int unreserve(uint64_t address, size_t bytes) {
  Region *range = overlapping(&reserved, address, 1);
  if (!range || range->start != address || range->bytes != bytes) return INVALID_VALUE;
  if (overlapping(&backed, address, bytes)) return INVALID_VALUE;
  reserved_bytes -= bytes;
  discard(&reserved, range);
  return OK;
}

int create_page(Card *card, size_t bytes, bool is_rdma, Page **page) {
  if (!bytes || bytes % GRAIN) return INVALID_VALUE;
  bool is_resident = !(card->quirks & LAZY);
  TRY(is_resident ? take(card, bytes) : bytes > card->total ? OUT_OF_MEMORY : OK);
  *page = new_handle("page", sizeof **page);
  **page = (Page){card, bytes, commit(bytes), .handles = 1, .is_rdma = is_rdma, .is_resident = is_resident};
  rdma_pages += is_rdma;
  return OK;
}

static void free_if_unused(Page *page) {
  if (page->handles || page->mappings) return;
  close_share(page->share);
  if (page->is_resident && !page->is_imported) page->card->used -= page->bytes;
  rdma_pages -= page->is_rdma;
  munmap(page->memory, page->bytes);
  free(page);
}

int release_page(Page *page) {
  check_handle("page", page);
  if (!--page->handles) retire_handle(page);
  free_if_unused(page);
  return OK;
}

void retain_page(Page *page) {
  if (!page->handles++) add_handle("page", page);
}

void allow_export(Page *page) { page->is_exportable = true; }

int export_page(Page *page, int *fd) {
  check_handle("page", page);
  if (!page->is_exportable) return INVALID_VALUE;
  if (!page->share.label) page->share = create_share(SHARED_PAGE, page->card, page->memory, page->bytes);
  return (*fd = fcntl(page->share.fd, F_DUPFD_CLOEXEC, 0)) < 0 ? OUT_OF_MEMORY : OK;
}

int import_page(int fd, Page **page) {
  Page opened = {.handles = 1, .is_imported = true, .is_resident = true};
  TRY(open_share(SHARED_PAGE, fd, &opened.share, &opened.memory));
  opened.card = &cards[opened.share.label->slot];
  opened.bytes = opened.share.label->bytes;
  *page = memcpy(new_handle("page", sizeof opened), &opened, sizeof opened);
  return OK;
}

void describe_page(const Page *page, Card **card, bool *is_exportable, bool *is_rdma) {
  check_handle("page", page);
  *card = page->card, *is_exportable = page->is_exportable || page->is_imported, *is_rdma = page->is_rdma;
}

int map(uint64_t address, size_t bytes, Page *page) {
  check_handle("page", page);
  Region *range = overlapping(&reserved, address, 1);
  if (!bytes || (address | bytes) % GRAIN || bytes > page->bytes) return INVALID_VALUE;
  if (!range || address + bytes > range->start + range->bytes) return INVALID_VALUE;
  if (overlapping(&backed, address, bytes)) return INVALID_VALUE;
  if (bytes < page->bytes) return NOT_SUPPORTED;
  page->mappings++;
  range->page_bytes = !range->page_bytes || range->page_bytes == bytes ? bytes : SIZE_MAX;
  add(&backed, (Region){.start = address, .bytes = bytes, .memory = page->memory, .card = page->card, .page = page});
  return OK;
}

bool is_in_use(const Page *page) {
  check_handle("page", page);
  return page->mappings;
}

size_t mapping_bytes(uint64_t address) {
  Region *region = overlapping(&backed, address, 1);
  return region && region->page && region->start == address ? region->bytes : 0;
}

bool has_one_page_size(uint64_t address) {
  Region *range = overlapping(&reserved, address, 1);
  return range && range->page_bytes != SIZE_MAX;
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
    region->page->mappings--;
    free_if_unused(region->page);
    discard(&backed, region);
  }
  return OK;
}

int grant(uint64_t address, size_t bytes, const Card *card) {
  if (!is_mapped(address, bytes)) return INVALID_VALUE;
  for (uint64_t at = address; at < address + bytes;) {
    Region *region = overlapping(&backed, at, 1);
    if (region->card != card && (region->card->quirks | card->quirks) & (UNLINKED | MIG)) return INVALID_DEVICE;
    Page *page = region->page;
    if (page->is_rdma && page->card->quirks & NO_RDMA_ACCESS) return UNKNOWN;
    if (!page->is_resident && take(page->card, page->bytes)) return NOT_READY;
    page->is_resident = true;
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

// Host memory that a piece of work touches.
typedef struct Touch {
  uintptr_t start, end;
  bool is_write;
} Touch;

static int by_start(const void *left, const void *right) {
  const Touch *a = left, *b = right;
  return (a->start > b->start) - (a->start < b->start);
}

static Touch *note_touches(Touch *next, uint64_t address, size_t bytes, bool is_write) {
  for (size_t part; (part = bytes); address += part, bytes -= part) {
    uintptr_t start = (uintptr_t)resolve(address, &part);
    *next++ = (Touch){start, start + part, is_write};
  }
  return next;
}

void expect_unaliased(uint64_t dst, size_t dst_bytes, uint64_t src, size_t src_bytes) {
  // Each side may begin and end within a page.
  Touch *touches = malloc(((dst_bytes + src_bytes) / GRAIN + 4) * sizeof *touches);
  Touch *end = note_touches(note_touches(touches, dst, dst_bytes, true), src, src_bytes, false);
  qsort(touches, end - touches, sizeof *touches, by_start);
  uintptr_t touched_to = 0, written_to = 0;
  for (Touch *touch = touches; touch < end; touch++) {
    if (touch->start < (touch->is_write ? touched_to : written_to))
      misuse("work writes bytes that it also reaches through another mapping of their page");
    if (touch->end > touched_to) touched_to = touch->end;
    if (touch->is_write && touch->end > written_to) written_to = touch->end;
  }
  free(touches);
}

char *resolve(uint64_t address, size_t *bytes) {
  Region *region = overlapping(&backed, address, 1);
  if (!region) misuse("queued work touched %#lx, which is freed or unmapped", address);
  if (region->opens && region->share.label->is_freed)
    misuse("queued work touched %#lx, which its exporter freed", address);
  size_t offset = address - region->start;
  if (*bytes > region->bytes - offset) *bytes = region->bytes - offset;
  return region->memory + offset;
}
