// The cards and their configuration, the lock, and the hooks that tests call.
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "model.h"

Card cards[MAX_CARDS];
int card_count, visible_count;

static Card *visible_cards[MAX_CARDS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_ulong calls;
static bool is_configured, is_forked;
static struct Fault {
  char name[64];
  int status;
} faults[4];

void misuse(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("test double: ", stderr);
  vfprintf(stderr, format, arguments);
  fputs("\n", stderr);
  abort();
}

// In the order of `enum Quirk`.
static const char *const QUIRKS[] = {
    "integrated", "mig",       "denied",      "lost",         "cloned", "inflated",       "unpaged",        "unlinked",
    "full",       "disguised", "understated", "unreservable", "lazy",   "no-rdma-create", "no-rdma-access", "unsized",
    "no-mps",     "unshared",  "no-context-event",
};

static unsigned parse_quirk(const char *name) {
  for (size_t bit = 0; bit < sizeof QUIRKS / sizeof *QUIRKS; bit++)
    if (!strcmp(name, QUIRKS[bit])) return 1u << bit;
  misuse("a card cannot be \"%s\"", name);
}

// `text` is like "512" or "512:mig:denied".
static void add_card(char *text) {
  if (card_count == MAX_CARDS) misuse("there can be at most %d cards", MAX_CARDS);
  Card *card = &cards[card_count];
  card->slot = card_count++;
  card->total = strtoull(strsep(&text, ":"), NULL, 10) * MIB;
  if (card->total < 16 * MIB) misuse("a card needs a size of at least 16, in MiB");
  while (text) card->quirks |= parse_quirk(strsep(&text, ":"));
  if (card->quirks & FULL) card->used = card->others = card->total - 8 * MIB;
  for (int i = 0; i < 16; i++) card->uuid[i] = 0xd0 + i;
  card->uuid[15] = card->slot - (card->quirks & CLONED ? 1 : 0);
}

// As in the real drivers, an entry that names no card ends the list.
static void pick_visible(const char *list) {
  for (char *end; *list && visible_count < card_count; list = end + (*end == ',')) {
    long slot = strtol(list, &end, 10);
    if (end == list || slot < 0 || slot >= card_count) return;
    cards[slot].ordinal = visible_count;
    visible_cards[visible_count++] = &cards[slot];
  }
}

static void mark_forked(void) { is_forked = true; }

void configure(const char *config, const char *otherwise, const char *visible) {
  if (is_configured) return;
  is_configured = true;
  pthread_atfork(NULL, NULL, mark_forked);
  char *copy = strdup(getenv(config) ?: otherwise);
  for (char *rest = copy; rest && *rest;) add_card(strsep(&rest, ","));
  free(copy);
  pick_visible(getenv(visible) ?: "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15");
}

int find_card(int ordinal, Card **card) {
  if (ordinal < 0 || ordinal >= visible_count) return INVALID_DEVICE;
  *card = visible_cards[ordinal];
  return (*card)->quirks & LOST ? UNKNOWN : OK;
}

size_t room(const Card *card) {
  size_t left = card->total - card->used, allowed = card->limit - (card->used - card->others);
  return card->limit && allowed < left ? allowed : left;
}

size_t free_bytes(const Card *card) {
  if (card->quirks & INFLATED) return 2 * card->total;
  return room(card) / (card->quirks & UNDERSTATED ? 2 : 1);
}

void card_uuid(const Card *card, bool of_whole_card, void *uuid) {
  memcpy(uuid, card->uuid, 16);
  if ((card->quirks & (MIG | DISGUISED)) == MIG && !of_whole_card) *(unsigned char *)uuid = 0x51;
}

void card_address(const Card *card, char *text, int len) { snprintf(text, len, "0000:%02x:00.0", 0xda + card->slot); }

void count_call(const char *name) {
  if (is_forked) misuse("%s was called in a forked child", name);
  atomic_fetch_add_explicit(&calls, 1, memory_order_relaxed);
}

// The fault that is set for `name`, or for null a free place.
static struct Fault *fault_of(const char *name) {
  for (struct Fault *fault = faults; fault < faults + sizeof faults / sizeof *faults; fault++)
    if (name ? fault->status && !strcmp(name, fault->name) : !fault->status) return fault;
  return NULL;
}

int enter(const char *name) {
  count_call(name);
  pthread_mutex_lock(&lock);
  struct Fault *fault = fault_of(name);
  if (!fault) return OK;
  int status = fault->status;
  fault->status = OK;
  return status;
}

void leave(int *unused) {
  (void)unused;
  pthread_mutex_unlock(&lock);
}

void let_others_in(void) {
  pthread_mutex_unlock(&lock);
  usleep(200);
  pthread_mutex_lock(&lock);
}

// The number of driver calls so far.
uint64_t double_calls(void) { return calls; }

// Makes the next call of the function `name` do nothing, and return `status`.
void double_fail(const char *name, int status) {
  pthread_mutex_lock(&lock);
  struct Fault *fault = fault_of(name) ?: fault_of(NULL);
  if (!fault) misuse("too many faults are set at once");
  snprintf(fault->name, sizeof fault->name, "%s", name);
  fault->status = status;
  pthread_mutex_unlock(&lock);
}
