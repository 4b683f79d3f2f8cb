// Graphs. A launch queues the nodes in the order of their capture, at the addresses that they had then.
#include <stdlib.h>

#include "queue.h"

struct Node {
  Work work;
  Nodes dependencies;
  size_t index;
};

struct Graph {
  Nodes nodes;
};

static void append(Nodes *nodes, Node *node) {
  nodes->items = realloc(nodes->items, (nodes->count + 1) * sizeof node);
  nodes->items[nodes->count++] = node;
}

void add_nodes(Nodes *nodes, Nodes more) {
  for (size_t i = 0; i < more.count; i++) {
    size_t at = 0;
    while (at < nodes->count && nodes->items[at] != more.items[i]) at++;
    if (at == nodes->count) append(nodes, more.items[i]);
  }
}

Graph *create_graph(void) { return new_handle("graph", sizeof(Graph)); }

Node *add_node(Graph *graph, Work work, Nodes dependencies) {
  Node *node = malloc(sizeof *node);
  *node = (Node){work, dependencies, graph->nodes.count};
  append(&graph->nodes, node);
  return node;
}

const Nodes *nodes_of(const Graph *graph) {
  check_handle("graph", graph);
  return &graph->nodes;
}

const Nodes *dependencies_of(const Node *node) { return &node->dependencies; }

// A flag for each node, set for `tips` and all that come before them.
static bool *ancestry(const Graph *graph, Nodes tips) {
  bool *is_before = calloc(graph->nodes.count + 1, sizeof *is_before);
  for (size_t i = 0; i < tips.count; i++) is_before[tips.items[i]->index] = true;
  for (size_t at = graph->nodes.count; at--;) {
    Nodes earlier = graph->nodes.items[at]->dependencies;
    for (size_t i = 0; is_before[at] && i < earlier.count; i++) is_before[earlier.items[i]->index] = true;
  }
  return is_before;
}

bool ends_in(const Graph *graph, Nodes tips) {
  bool *is_before = ancestry(graph, tips);
  size_t count = 0;
  while (is_before[count]) count++;
  free(is_before);
  return count == graph->nodes.count;
}

static bool writes_what_is_touched(const Work *writer, const Work *other) {
  return overlap(other->dst, other->bytes, writer->dst, writer->bytes) ||
         (!other->is_fill && overlap(other->src, other->bytes, writer->dst, writer->bytes));
}

void expect_no_race(const Graph *graph) {
  for (size_t at = 0; at < graph->nodes.count; at++) {
    const Node *node = graph->nodes.items[at];
    if (!node->work.bytes) continue;
    bool *is_before = ancestry(graph, node->dependencies);
    for (size_t i = 0; i < at; i++) {
      const Work *other = &graph->nodes.items[i]->work;
      if (is_before[i] || !other->bytes) continue;
      if (writes_what_is_touched(&node->work, other) || writes_what_is_touched(other, &node->work))
        misuse("two branches of a graph race for the same bytes");
    }
    free(is_before);
  }
}

Graph *instantiate(const Graph *graph) {
  const Nodes *nodes = nodes_of(graph);
  Graph *copy = new_handle("executable graph", sizeof *copy);
  for (size_t i = 0; i < nodes->count; i++) add_node(copy, nodes->items[i]->work, (Nodes){});
  return copy;
}

int destroy_graph(const char *kind, Graph *graph) {
  check_handle(kind, graph);
  retire_handle(graph);
  for (size_t i = 0; i < graph->nodes.count; i++) {
    free(graph->nodes.items[i]->dependencies.items);
    free(graph->nodes.items[i]);
  }
  free(graph->nodes.items);
  free(graph);
  return OK;
}

int launch_graph(const Graph *graph, Stream *stream) {
  check_handle("executable graph", graph);
  TRY(check_stream_capture(stream));
  for (size_t i = 0; i < graph->nodes.count; i++) {
    const Work *work = &graph->nodes.items[i]->work;
    if (!is_reachable(work)) misuse("a graph was launched after memory that it uses was freed or unmapped");
    enqueue(stream, (Step){.work = *work});
  }
  return OK;
}
