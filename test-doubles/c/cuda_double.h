// What the files of the CUDA test double share.
#pragma once

#include <cuda.h>

#include "model.h"

struct CUctx_st {
  Card *card;
  int references;
  bool is_green;
};

// Another process on a card.
typedef struct Neighbour {
  int slot;
  char lists[4];  // those of NVML that have it: c for compute, g for graphics, m for MPS
  unsigned pid;
  size_t bytes;
} Neighbour;

#define MAX_NEIGHBOURS 256
#define TOP_PRIORITY (-5)

extern Neighbour neighbours[MAX_NEIGHBOURS];
extern int neighbour_count;
extern bool is_initialized;

void configure_cuda(void);
int current_card(Card **card);
// The calling thread's context or null. It is not counted as a call.
CUcontext current_context(void);
// Finds a stream of any context, unless that context is destroyed.
int open_stream(Card *current, CUstream handle, Stream **stream);
// Queues a kernel that computes nothing.
int launch_nothing(CUstream handle);

// Begins a call that needs `cuInit`.
#define ENTER \
  LOCK;       \
  TRY(fault_ ?: is_initialized ? OK : NOT_INITIALIZED)

// Begins a call about the device `ordinal`, as `card`.
#define ENTER_DEVICE(ordinal) \
  ENTER;                      \
  Card *card;                 \
  TRY(find_card(ordinal, &card))

// Begins a call that needs a current context, whose device is `card`.
#define ENTER_CONTEXT \
  ENTER;              \
  Card *card;         \
  TRY(current_card(&card))

// Begins a call about the stream `handle`, as `stream`.
#define ENTER_ANY_STREAM(handle) \
  ENTER_CONTEXT;                 \
  Stream *stream;                \
  TRY(open_stream(card, handle, &stream))

// Begins a call that queues work on it, for which it must be on the current context's card.
#define ENTER_STREAM(handle) \
  ENTER_ANY_STREAM(handle);  \
  TRY(card_of_stream(stream) == card ? OK : INVALID_HANDLE)
