// Events.
#include <stdlib.h>

#include "queue.h"

struct Event {
  Card *card;
  Point point;
  int polls;
  Capture *capture;  // in which it was last recorded
  Nodes tips;        // what it stands for there
  Share share;
  bool is_opened;
};

Event *create_event(Card *card) {
  Event *event = new_handle("event", sizeof *event);
  event->card = card;
  return event;
}

static void check_event(const Event *event) {
  check_handle("event", event);
  if (event->is_opened && event->share.label->is_freed) misuse("an event was used after its exporter destroyed it");
}

// The latest record of a shared event, by any process.
static Mark latest_record(const Event *event) {
  Label *label = event->share.label;
  return label ? (Mark){&label->done, label->recorded} : (Mark){};
}

int destroy_event(Event *event) {
  check_handle("event", event);
  retire_handle(event);
  if (event->share.label && !event->is_opened) event->share.label->is_freed = true;
  close_share(event->share);
  free(event->tips.items);
  free(event);
  return OK;
}

int record_event(Event *event, Stream *stream) {
  check_event(event);
  if (event->card != stream->card) return INVALID_HANDLE;
  TRY(stream->capture ? check_unspoiled(stream->capture) : check_stream_capture(stream));
  event->capture = stream->capture;
  event->tips.count = 0;
  add_nodes(&event->tips, stream->tips);
  if (event->share.label && !event->capture) {
    // Another process cannot make this one's work run, so it runs now.
    event->share.label->recorded++;
    enqueue(stream, (Step){.sets = latest_record(event)});
    try_run_to((Point){stream, stream->awaited_elsewhere = stream->queued});
  }
  event->point = (Point){stream, stream->queued};
  return OK;
}

void expect_stream_of(const Event *event) {
  check_event(event);
  if (event->point.stream && event->point.stream->is_destroyed) misuse("an event's stream was destroyed");
}

static int check_host_may_ask(const Event *event) {
  check_event(event);
  return event->capture ? spoil(event->capture, CAPTURED_EVENT) : check_capture();
}

int query_event(Event *event) {
  TRY(check_host_may_ask(event));
  if (has_flaw("events-pass-early")) return OK;
  return poll_point(event->point, &event->polls) ?: is_reached(latest_record(event)) ? OK : NOT_READY;
}

int sync_event(Event *event) { return check_host_may_ask(event) ?: run_to(event->point, latest_record(event)); }

int wait_event(Stream *stream, Event *event) {
  check_event(event);
  Step step = {.after = event->point, .awaits = latest_record(event)};
  if (!event->point.stream && !step.awaits.value) return OK;
  if (stream->capture || event->capture) return capture_wait(stream, event->capture, event->tips);
  TRY(check_stream_capture(stream));
  return is_done(step.after) && is_reached(step.awaits) ? OK : enqueue(stream, step);
}

void share_event(Event *event) { event->share = create_share(SHARED_EVENT, event->card, NULL, 0); }

int export_event(const Event *event, Ticket *ticket) {
  check_event(event);
  if (!event->share.label || event->is_opened) return INVALID_HANDLE;
  *ticket = ticket_for(event->share);
  return OK;
}

int open_event(Ticket ticket, Event **event) {
  Share share;
  TRY(redeem(SHARED_EVENT, ticket, &share, NULL));
  *event = create_event(&cards[share.label->slot]);
  (*event)->share = share, (*event)->is_opened = true;
  return OK;
}
