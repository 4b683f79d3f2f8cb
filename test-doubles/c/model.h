// A model of a few cards, behind both the CUDA and the HIP test double.
//
// Functions return the status codes that the two drivers share. What a real driver refuses is
// refused with its code; what it would let corrupt memory aborts the process.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
  OK = 0,
  INVALID_VALUE = 1,
  OUT_OF_MEMORY = 2,
  NOT_INITIALIZED = 3,
  NO_DEVICE = 100,
  INVALID_DEVICE = 101,
  INVALID_HANDLE = 400,
  ILLEGAL_STATE = 401,
  NOT_FOUND = 500,
  NOT_READY = 600,
  ALREADY_PINNED = 712,
  NOT_PINNED = 713,
  NOT_SUPPORTED = 801,
  CAPTURE_UNSUPPORTED = 900,
  CAPTURE_INVALIDATED = 901,
  CAPTURE_MERGE = 902,
  CAPTURE_UNMATCHED = 903,
  CAPTURE_UNJOINED = 904,
  CAPTURE_ISOLATION = 905,
  CAPTURE_IMPLICIT = 906,
  CAPTURED_EVENT = 907,
  CAPTURE_WRONG_THREAD = 908,
  UNKNOWN = 999,
};

#define MIB ((size_t)1 << 20)
#define GRAIN (2 * MIB)
#define MAX_CARDS 16
#define TRY(call)                \
  do {                           \
    int status_ = (call);        \
    if (status_) return status_; \
  } while (0)

// cards.c

enum Quirk {
  INTEGRATED = 1 << 0,       // shares the host's memory, which NVML cannot read
  MIG = 1 << 1,              // a slice of a card with four times the memory
  DENIED = 1 << 2,           // NVML refuses to read its memory
  LOST = 1 << 3,             // every call about it fails
  CLONED = 1 << 4,           // has the UUID of the card before it
  INFLATED = 1 << 5,         // reports more free memory than it has
  UNPAGED = 1 << 6,          // cannot map pages
  UNLINKED = 1 << 7,         // cannot be a peer, of a card or of a network card
  FULL = 1 << 8,             // another process holds all but 8 MiB
  DISGUISED = 1 << 9,        // with MIG: shows the whole card's name and UUID
  UNDERSTATED = 1 << 10,     // reports half of its free memory, and shares the host's page tables
  UNRESERVABLE = 1 << 11,    // claims to map pages, but reserves no addresses
  LAZY = 1 << 12,            // finds a page's memory only when access is first set
  NO_RDMA_CREATE = 1 << 13,  // claims RDMA, but refuses its flag
  NO_RDMA_ACCESS = 1 << 14,  // claims RDMA, but gives no access to a page with its flag
  UNSIZED = 1 << 15,         // NVML lists its processes without their memory, as under Windows
  NO_MPS = 1 << 16,          // no MPS daemon serves it, so a client's limit means nothing
  UNSHARED = 1 << 17,        // cannot export pages as file descriptors
  NO_CTX_EVENT = 1 << 18,    // has `cuCtxRecordEvent`, and refuses it
};

typedef struct Card {
  int slot;     // its place in the configuration
  int ordinal;  // its number among the visible cards
  unsigned quirks;
  size_t total, used;
  size_t others;  // the part of `used` that other processes hold
  size_t limit;   // on this process as a client of MPS, or 0
  unsigned char uuid[16];
  unsigned peers;  // a bit for each slot that may reach its allocations
  struct Slab *slabs;
  struct Stream *default_stream;
} Card;

extern Card cards[MAX_CARDS];
extern int card_count, visible_count;

// Reads the cards from the variable `config`, once, and picks those that `visible` lists.
void configure(const char *config, const char *otherwise, const char *visible);
int find_card(int ordinal, Card **card);
// What this process can still allocate, and what the driver says that it can.
size_t room(const Card *card);
size_t free_bytes(const Card *card);
void card_uuid(const Card *card, bool of_whole_card, void *uuid);
void card_address(const Card *card, char *text, int len);
_Noreturn void misuse(const char *format, ...) __attribute__((format(printf, 1, 2)));

// Counts a call, and aborts in a child that was forked after `configure`.
void count_call(const char *name);
// Counts a call and takes the model's lock. Returns the fault that a test has set for it, if any.
int enter(const char *name);
void leave(int *unused);
// Holds the lock until the function returns.
#define LOCK int fault_ __attribute__((cleanup(leave))) = enter(__func__)

// Lets go of the lock for a moment, so that another thread can end a wait.
void let_others_in(void);

// handles.c

// Live handles, so that a dead one is noticed. `kind` is compared by its text.
void *new_handle(const char *kind, size_t bytes);
void add_handle(const char *kind, const void *handle);
void check_handle(const char *kind, const void *handle);
void retire_handle(void *handle);

// sharing.c

enum Contents { SHARED_ALLOCATION = 0x68770001, SHARED_PAGE, SHARED_EVENT };

// The start of a file that processes share.
typedef struct Label {
  enum Contents contents;
  int slot;
  size_t bytes;
  _Atomic bool is_freed;            // of an allocation or an event, by the process that made it
  _Atomic uint64_t recorded, done;  // of an event
} Label;

// Such a file. It is absent while `label` is null.
typedef struct Share {
  int fd;
  Label *label;
} Share;

// What names a file to another process.
typedef struct Ticket {
  int pid, fd;
  uint64_t inode;
} Ticket;

// Moves `memory` into a new file, and leaves it at its address.
Share create_share(enum Contents contents, const Card *card, char *memory, size_t bytes);
// Maps the file behind `fd`, which stays the caller's.
int open_share(enum Contents contents, int fd, Share *share, char **memory);
Ticket ticket_for(Share share);
int redeem(enum Contents contents, Ticket ticket, Share *share, char **memory);
void close_share(Share share);

// memory.c

typedef struct Page Page;

int allocate(Card *card, size_t bytes, uint64_t *address);
int release(uint64_t address);
int pin(size_t bytes, void **start);
int unpin(void *start);
// Pins memory that stays the caller's.
int pin_in_place(void *start, size_t bytes);
int unpin_in_place(void *start);
bool is_pinned(const void *address);
bool is_on_device(uint64_t address);

// An allocation, or one mapping of a page.
typedef struct Extent {
  uint64_t start;
  size_t bytes;
  Card *card;
  Page *page;
} Extent;

int find_extent(uint64_t address, Extent *extent);
int export_allocation(uint64_t address, Ticket *ticket);
// Opening one allocation again gives the same address, and needs one more close.
int open_allocation(const Card *card, Ticket ticket, bool may_be_peer, uint64_t *address);
int close_allocation(uint64_t address);
// Fails if all reservations together would pass `limit` bytes.
int reserve(size_t bytes, size_t limit, uint64_t *address);
int unreserve(uint64_t address, size_t bytes);
int create_page(Card *card, size_t bytes, bool is_rdma, Page **page);
int release_page(Page *page);
// Gives a mapped page's handle again, to be released once more.
void retain_page(Page *page);
void allow_export(Page *page);
int export_page(Page *page, int *fd);
int import_page(int fd, Page **page);
void describe_page(const Page *page, Card **card, bool *is_exportable, bool *is_rdma);
int map(uint64_t address, size_t bytes, Page *page);
int unmap(uint64_t address, size_t bytes);
int grant(uint64_t address, size_t bytes, const Card *card);
// Whether the page is mapped anywhere.
bool is_in_use(const Page *page);
// The size of the mapping that starts at `address`, or 0.
size_t mapping_bytes(uint64_t address);
// Whether `address` is reserved, and all pages that were mapped in its range had one size.
bool has_one_page_size(uint64_t address);
// Whether `card` may read and write all of the range.
bool can_reach(const Card *card, uint64_t address, size_t bytes);
// Aborts if one piece of work writes bytes that it also reaches through a second mapping of their page.
void expect_unaliased(uint64_t dst, size_t dst_bytes, uint64_t src, size_t src_bytes);
// The host memory behind `address`. Shortens `bytes` to what is contiguous there.
char *resolve(uint64_t address, size_t *bytes);

// queue.c

typedef struct Stream Stream;
typedef struct Event Event;

// A copy, a fill, or with no bytes a kernel. Each side is a device address, or the host's if its flag says so.
typedef struct Work {
  uint64_t dst, src;
  size_t bytes;
  bool to_host, from_host, is_fill;
  unsigned char value;
  bool owns_src;                    // the source is a staged copy, to be freed afterwards
  const Card *dst_card, *src_card;  // which card reaches each side, if not the stream's
} Work;

// Null and 1 name the default stream of `current`, and 2 names the calling thread's own.
Stream *find_stream(Card *current, void *handle);
Stream *create_stream(Card *card);
Card *card_of_stream(const Stream *stream);

// What a stream was made with.
typedef struct Traits {
  bool is_blocking;
  int priority;
  void *green_context;
} Traits;

Traits *traits_of(Stream *stream);
int destroy_stream(void *handle);
// Queues work whose device sides the stream's card can reach. `source` reaches the source instead, if given.
int submit(Stream *stream, Work work, const Card *source);
int sync_stream(Stream *stream);
int query_stream(Stream *stream);
// Runs everything queued on `card`.
int sync_card(const Card *card);
// A new stream that waits for all that is queued on the card.
Stream *follow_card(Card *card);
// Aborts if queued work still names any of the range.
void expect_idle(const char *action, uint64_t address, size_t bytes);
// Queues a step that does not end until `release_stream`.
int hold_stream(Stream *stream);
// A handle that names no single stream releases every default and per-thread stream.
void release_stream(void *handle);

// events.c

Event *create_event(Card *card);
int destroy_event(Event *event);
int record_event(Event *event, Stream *stream);
// Aborts if the stream on which the event was last recorded is gone.
void expect_stream_of(const Event *event);
int query_event(Event *event);
int sync_event(Event *event);
int wait_event(Stream *stream, Event *event);
// Makes an event that other processes can open.
void share_event(Event *event);
int export_event(const Event *event, Ticket *ticket);
int open_event(Ticket ticket, Event **event);

// graphs.c

typedef struct Graph Graph;
typedef struct Node Node;

typedef struct Nodes {
  Node **items;
  size_t count;
} Nodes;

const Nodes *nodes_of(const Graph *graph);
const Nodes *dependencies_of(const Node *node);
// A graph that can be launched, and that outlives `graph`.
Graph *instantiate(const Graph *graph);
// `kind` is "graph" or "executable graph".
int destroy_graph(const char *kind, Graph *graph);
// Aborts if the graph names memory that is freed or unmapped.
int launch_graph(const Graph *graph, Stream *stream);

// capture.c

typedef struct CaptureInfo {
  enum { NOT_CAPTURING, CAPTURING, SPOILED } status;
  uint64_t id;
  Graph *graph;
  Nodes tips;  // what the stream's next node will depend on
} CaptureInfo;

int begin_capture(Stream *stream, int mode);
bool is_captured(const Stream *stream);
int describe_capture(const Stream *stream, CaptureInfo *info);
int end_capture(Stream *stream, Graph **graph);
int exchange_capture_mode(int *mode);
// Fails, and spoils the captures concerned, if any forbids this thread to wait, query or allocate.
int check_capture(void);
// The same if a stream of `card` is being captured, whatever the modes.
int check_card_capture(const Card *card);
// The same if `stream` is being captured, or is a default stream that would wait for one that is.
int check_stream_capture(const Stream *stream);
