// What the model's streams, events, captures and graphs share.
#pragma once

#include "model.h"

typedef struct Capture Capture;

// The end of a stream's first `count` steps.
typedef struct Point {
  Stream *stream;
  uint64_t count;
} Point;

// A value of a counter that a test, or another process, may raise. With no counter it is always reached.
typedef struct Mark {
  _Atomic uint64_t *counter;
  uint64_t value;
} Mark;

typedef struct Step {
  Work work;
  Point after;
  Mark awaits, sets;
  struct Step *next;
} Step;

// Never freed, since events and waits outlive their streams.
struct Stream {
  Card *card;
  Traits traits;
  Step *first, *last;
  uint64_t queued, done;
  uint64_t awaited_elsewhere;  // the steps that another process may wait for
  uint64_t holds;
  _Atomic uint64_t releases;
  int polls;
  bool is_implicit, is_destroyed;
  Capture *capture;
  Nodes tips;  // in a capture: what its next node will depend on
  Stream *next, *next_busy, *next_captured;
};

// queue.c

// Whether a test has asked for a driver that is broken in this way.
bool has_flaw(const char *name);
bool overlap(uint64_t a, size_t a_bytes, uint64_t b, size_t b_bytes);
bool is_reachable(const Work *work);
bool is_done(Point point);
bool is_reached(Mark mark);
// Runs work up to `point`, or until a step awaits a mark. Returns whether it got there.
bool try_run_to(Point point);
// Waits for both. Other threads may call the driver meanwhile.
int run_to(Point point, Mark mark);
int poll_point(Point point, int *polls);
int enqueue(Stream *stream, Step step);

// graphs.c

Graph *create_graph(void);
// Adds to `nodes` those of `more` that it lacks.
void add_nodes(Nodes *nodes, Nodes more);
// The node takes over `dependencies`.
Node *add_node(Graph *graph, Work work, Nodes dependencies);
// Whether every node of the graph is one of `tips`, or comes before one.
bool ends_in(const Graph *graph, Nodes tips);
// Aborts if two nodes that may run at once touch the same bytes, and one of them writes.
void expect_no_race(const Graph *graph);

// capture.c

int capture_work(Stream *stream, Work work);
// Fails if the capture is spoiled.
int check_unspoiled(const Capture *capture);
// Makes `stream` wait for `tips` of `capture`, which may be null for work outside any capture.
int capture_wait(Stream *stream, Capture *capture, Nodes tips);
// Returns `status`.
int spoil(Capture *capture, int status);
