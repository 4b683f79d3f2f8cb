// Stream capture, and the calls that it forbids.
#include <pthread.h>
#include <stdlib.h>

#include "queue.h"

enum { GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE };

// Never freed, since events outlive the capture that they were recorded in.
struct Capture {
  uint64_t id;
  int mode;
  pthread_t thread;
  Stream *origin, *streams;
  Graph *graph;
  bool is_spoiled, is_over;
  Capture *next;
};

static Capture *under_way;
static _Thread_local int thread_mode;

int spoil(Capture *capture, int status) {
  capture->is_spoiled = true;
  return status;
}

int check_unspoiled(const Capture *capture) { return capture->is_spoiled ? CAPTURE_INVALIDATED : OK; }

bool is_captured(const Stream *stream) { return stream->capture; }

static bool is_default(const Stream *stream) { return stream == stream->card->default_stream; }

static bool is_own(const Capture *capture) { return pthread_equal(capture->thread, pthread_self()); }

static void join(Stream *stream, Capture *capture) {
  stream->capture = capture;
  stream->next_captured = capture->streams;
  capture->streams = stream;
}

// The capture of a blocking stream that `stream` would wait for, as the default one.
static Capture *implied_by(const Stream *stream) {
  for (Capture *capture = is_default(stream) ? under_way : NULL; capture; capture = capture->next)
    for (Stream *member = capture->streams; member; member = member->next_captured)
      if (member->card == stream->card && member->traits.is_blocking) return capture;
  return NULL;
}

int begin_capture(Stream *stream, int mode) {
  static uint64_t last_id;
  if (mode < GLOBAL_MODE || mode > RELAXED_MODE) return INVALID_VALUE;
  if (is_default(stream)) return CAPTURE_UNSUPPORTED;
  if (stream->capture) return ILLEGAL_STATE;
  Capture *capture = malloc(sizeof *capture);
  *capture = (Capture){++last_id, mode, pthread_self(), stream, .graph = create_graph(), .next = under_way};
  join(stream, under_way = capture);
  return OK;
}

int describe_capture(const Stream *stream, CaptureInfo *info) {
  if (implied_by(stream)) return CAPTURE_IMPLICIT;
  Capture *capture = stream->capture;
  *info = (CaptureInfo){NOT_CAPTURING, 0, NULL, stream->tips};
  if (capture)
    *info = (CaptureInfo){capture->is_spoiled ? SPOILED : CAPTURING, capture->id, capture->graph, stream->tips};
  return OK;
}

int capture_work(Stream *stream, Work work) {
  TRY(check_unspoiled(stream->capture));
  Node *node = add_node(stream->capture->graph, work, stream->tips);
  stream->tips = (Nodes){};
  add_nodes(&stream->tips, (Nodes){&node, 1});
  return OK;
}

int capture_wait(Stream *stream, Capture *capture, Nodes tips) {
  if (!capture) return spoil(stream->capture, CAPTURE_ISOLATION);
  if (capture->is_over) return stream->capture ? spoil(stream->capture, CAPTURE_ISOLATION) : CAPTURED_EVENT;
  if (stream->capture && stream->capture != capture) return spoil(capture, spoil(stream->capture, CAPTURE_MERGE));
  if (is_default(stream)) return spoil(capture, CAPTURE_IMPLICIT);
  TRY(check_unspoiled(capture));
  if (!stream->capture) join(stream, capture);
  add_nodes(&stream->tips, tips);
  return OK;
}

int end_capture(Stream *stream, Graph **graph) {
  Capture *capture = stream->capture;
  *graph = NULL;
  if (!capture) return ILLEGAL_STATE;
  if (capture->origin != stream) return spoil(capture, CAPTURE_UNMATCHED);
  if (capture->mode != RELAXED_MODE && !is_own(capture)) return spoil(capture, CAPTURE_WRONG_THREAD);
  int status = check_unspoiled(capture) ?: ends_in(capture->graph, stream->tips) ? OK : CAPTURE_UNJOINED;

  for (Stream *member = capture->streams; member; member = member->next_captured)
    member->capture = NULL, member->tips.count = 0;
  Capture **link = &under_way;
  while (*link != capture) link = &(*link)->next;
  *link = capture->next;
  capture->is_over = true;

  if (status) return destroy_graph("graph", capture->graph), status;
  expect_no_race(*graph = capture->graph);
  return OK;
}

int exchange_capture_mode(int *mode) {
  if (*mode < GLOBAL_MODE || *mode > RELAXED_MODE) return INVALID_VALUE;
  int former = thread_mode;
  thread_mode = *mode;
  *mode = former;
  return OK;
}

int check_capture(void) {
  int status = OK;
  for (Capture *capture = under_way; capture && thread_mode != RELAXED_MODE; capture = capture->next)
    if (is_own(capture) ? capture->mode != RELAXED_MODE : capture->mode == GLOBAL_MODE && thread_mode == GLOBAL_MODE)
      status = spoil(capture, CAPTURE_UNSUPPORTED);
  return status;
}

int check_card_capture(const Card *card) {
  int status = OK;
  for (Capture *capture = under_way; capture; capture = capture->next)
    for (Stream *member = capture->streams; member; member = member->next_captured)
      if (member->card == card) status = spoil(capture, CAPTURE_UNSUPPORTED);
  return status;
}

int check_stream_capture(const Stream *stream) {
  if (stream->capture) return spoil(stream->capture, CAPTURE_UNSUPPORTED);
  Capture *capture = implied_by(stream);
  return capture ? spoil(capture, CAPTURE_IMPLICIT) : OK;
}
