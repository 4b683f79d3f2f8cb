// Streams.
//
// Work runs as late as a driver could run it: when something waits for it, when it has been polled
// for a few times, or when its queue is full. No stream waits for another unless it is told to.
// So a missing wait shows as wrong data.
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "queue.h"

#define QUEUE_DEPTH 1024
#define POLLS_UNTIL_DONE 3
#define PATIENCE_SECONDS 20

bool has_flaw(const char *name) {
  static const char *flaw;
  flaw = flaw ?: getenv("HIGHWATER_DOUBLE_FLAW") ?: "";
  return !strcmp(flaw, name);
}

// Every stream, and those of them with steps left.
static Stream *streams, *busy;
static uint64_t live_streams;

// The number of streams that are not destroyed, with the default ones.
uint64_t double_streams(void) { return live_streams; }

static void perform(Work work) {
  while (work.bytes) {
    size_t bytes = work.bytes;
    char *dst = work.to_host ? (char *)work.dst : resolve(work.dst, &bytes);
    if (work.is_fill) {
      memset(dst, work.value, bytes);
    } else {
      char *src = work.from_host ? (char *)work.src : resolve(work.src, &bytes);
      memcpy(dst, src, bytes);
    }
    work.dst += bytes, work.src += bytes, work.bytes -= bytes;
  }
}

bool is_done(Point point) { return !point.stream || point.stream->done >= point.count; }

bool is_reached(Mark mark) { return !mark.counter || *mark.counter >= mark.value; }

bool try_run_to(Point point) {
  for (Stream *stream = point.stream; !is_done(point); stream->done++) {
    Step *step = stream->first;
    if (!try_run_to(step->after) || !is_reached(step->awaits)) return false;
    perform(step->work);
    if (step->work.owns_src) free((void *)step->work.src);
    if (!is_reached(step->sets)) *step->sets.counter = step->sets.value;
    if (!(stream->first = step->next)) {
      Stream **link = &busy;
      while (*link != stream) link = &(*link)->next_busy;
      *link = stream->next_busy;
    }
    free(step);
  }
  return true;
}

int run_to(Point point, Mark mark) {
  for (time_t start = 0; !try_run_to(point) || !is_reached(mark); let_others_in()) {
    start = start ?: time(NULL);
    if (time(NULL) - start > PATIENCE_SECONDS) misuse("the host waits for a stream that is held and never released");
  }
  return OK;
}

int enqueue(Stream *stream, Step step) {
  while (stream->queued - stream->done == QUEUE_DEPTH) run_to((Point){stream, stream->done + 1}, (Mark){});
  Step *added = memcpy(malloc(sizeof step), &step, sizeof step);
  if (stream->first) {
    stream->last->next = added;
  } else {
    stream->first = added;
    stream->next_busy = busy;
    busy = stream;
  }
  stream->last = added;
  stream->queued++;
  return OK;
}

int poll_point(Point point, int *polls) {
  if (!is_done(point) && ++*polls < POLLS_UNTIL_DONE) return NOT_READY;
  *polls = 0;
  return try_run_to(point) ? OK : NOT_READY;
}

bool overlap(uint64_t a, size_t a_bytes, uint64_t b, size_t b_bytes) {
  return a_bytes && a < b + b_bytes && b < a + a_bytes;
}

Stream *create_stream(Card *card) {
  Stream *stream = new_handle("stream", sizeof *stream);
  *stream = (Stream){.card = card, .next = streams};
  live_streams++;
  return streams = stream;
}

static Stream *implicit_stream(Card *card, Stream **place) {
  if (!*place) {
    *place = create_stream(card);
    (*place)->is_implicit = true;
    (*place)->traits.is_blocking = true;
  }
  return *place;
}

Stream *find_stream(Card *current, void *handle) {
  static _Thread_local Stream *own[MAX_CARDS];
  if ((uintptr_t)handle <= 1) return implicit_stream(current, &current->default_stream);
  if ((uintptr_t)handle == 2) return implicit_stream(current, &own[current->slot]);
  check_handle("stream", handle);
  return handle;
}

Card *card_of_stream(const Stream *stream) { return stream->card; }

Traits *traits_of(Stream *stream) { return &stream->traits; }

int destroy_stream(void *handle) {
  if ((uintptr_t)handle <= 2) return INVALID_HANDLE;
  check_handle("stream", handle);
  TRY(check_stream_capture(handle));
  retire_handle(handle);
  ((Stream *)handle)->is_destroyed = true;
  live_streams--;
  return OK;
}

bool is_reachable(const Work *work) {
  if (!work->to_host && !can_reach(work->dst_card, work->dst, work->bytes)) return false;
  return work->is_fill || work->from_host || can_reach(work->src_card, work->src, work->bytes);
}

int submit(Stream *stream, Work work, const Card *source) {
  bool reads_device = !work.is_fill && !work.from_host;
  work.dst_card = work.dst_card ?: stream->card;
  work.src_card = source ?: stream->card;
  if (!is_reachable(&work)) return INVALID_VALUE;
  if (reads_device && overlap(work.dst, work.bytes, work.src, work.bytes)) misuse("the sides of a copy overlap");
  if (work.bytes) expect_unaliased(work.dst, work.to_host ? 0 : work.bytes, work.src, reads_device ? work.bytes : 0);
  if (work.is_fill && has_flaw("fills-crash")) signal(SIGSEGV, SIG_DFL), raise(SIGSEGV);
  while (work.is_fill && has_flaw("fills-hang")) fputs("test double: stuck in a fill\n", stderr), pause();
  if (work.is_fill && work.bytes && has_flaw("fills-fall-short")) work.bytes--;
  if (stream->capture) return capture_work(stream, work);
  return check_stream_capture(stream) ?: enqueue(stream, (Step){.work = work});
}

int sync_stream(Stream *stream) { return run_to((Point){stream, stream->queued}, (Mark){}); }

int query_stream(Stream *stream) { return poll_point((Point){stream, stream->queued}, &stream->polls); }

int sync_card(const Card *card) {
  for (Stream *stream = busy; stream;) {
    if (stream->card == card) {
      sync_stream(stream);
      stream = busy;
    } else {
      stream = stream->next_busy;
    }
  }
  return OK;
}

Stream *follow_card(Card *card) {
  Stream *follower = create_stream(card);
  for (Stream *stream = streams; stream; stream = stream->next)
    if (stream->card == card && stream != follower && stream->first)
      enqueue(follower, (Step){.after = {stream, stream->queued}});
  return follower;
}

void expect_idle(const char *action, uint64_t address, size_t bytes) {
  for (Stream *stream = busy; stream; stream = stream->next_busy) {
    for (Step *step = stream->first; step; step = step->next) {
      Work *work = &step->work;
      if (overlap(work->dst, work->bytes, address, bytes) ||
          (!work->is_fill && overlap(work->src, work->bytes, address, bytes)))
        misuse("%zu bytes at %#lx were %s while queued work still uses them", bytes, address, action);
    }
  }
}

int hold_stream(Stream *stream) {
  return check_stream_capture(stream) ?: enqueue(stream, (Step){.awaits = {&stream->releases, ++stream->holds}});
}

void release_stream(void *handle) {
  for (Stream *stream = streams; stream; stream = stream->next)
    if (stream == handle || ((uintptr_t)handle <= 2 && stream->is_implicit)) stream->releases = stream->holds;
  for (Stream *stream = streams; stream; stream = stream->next) try_run_to((Point){stream, stream->awaited_elsewhere});
}
