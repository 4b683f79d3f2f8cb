// The CUDA test double: stream capture and graphs.
#include "cuda_double.h"

CUresult cuStreamBeginCapture(CUstream handle, CUstreamCaptureMode mode) {
  ENTER_STREAM(handle);
  return begin_capture(stream, mode);
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
  ENTER_STREAM(handle);
  return end_capture(stream, (Graph **)graph);
}

CUresult cuStreamIsCapturing(CUstream handle, CUstreamCaptureStatus *status) {
  ENTER_ANY_STREAM(handle);
  CaptureInfo info;
  TRY(describe_capture(stream, &info));
  *status = info.status;
  return OK;
}

CUresult cuStreamGetCaptureInfo(CUstream handle, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph,
                                const CUgraphNode **tips, const CUgraphEdgeData **edges, size_t *tip_count) {
  ENTER_ANY_STREAM(handle);
  CaptureInfo info;
  TRY(describe_capture(stream, &info));
  *status = info.status;
  if (info.status != CAPTURING) return OK;
  if (id) *id = info.id;
  if (graph) *graph = (CUgraph)info.graph;
  if (tips) *tips = (const CUgraphNode *)info.tips.items;
  if (edges) *edges = NULL;
  if (tip_count) *tip_count = info.tips.count;
  return OK;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  count_call(__func__);
  return exchange_capture_mode((int *)mode);
}

// With no list this counts. A list that is too long is filled with nulls.
static int list_nodes(const Nodes *nodes, CUgraphNode *list, CUgraphEdgeData *edges, size_t *count) {
  for (size_t i = 0; list && i < *count; i++) {
    list[i] = i < nodes->count ? (CUgraphNode)nodes->items[i] : NULL;
    if (edges) edges[i] = (CUgraphEdgeData){};
  }
  if (!list || *count > nodes->count) *count = nodes->count;
  return OK;
}

CUresult cuGraphGetNodes(CUgraph graph, CUgraphNode *list, size_t *count) {
  ENTER;
  return list_nodes(nodes_of((Graph *)graph), list, NULL, count);
}

CUresult cuGraphNodeGetDependencies(CUgraphNode node, CUgraphNode *list, CUgraphEdgeData *edges, size_t *count) {
  ENTER;
  return list_nodes(dependencies_of((Node *)node), list, edges, count);
}

CUresult cuGraphInstantiate(CUgraphExec *executable, CUgraph graph, unsigned long long flags) {
  ENTER_CONTEXT;
  if (!graph || flags > 15) return INVALID_VALUE;
  *executable = (CUgraphExec)instantiate((Graph *)graph);
  return OK;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream handle) {
  ENTER_STREAM(handle);
  return launch_graph((Graph *)executable, stream);
}

CUresult cuGraphDestroy(CUgraph graph) {
  ENTER;
  return graph ? destroy_graph("graph", (Graph *)graph) : INVALID_VALUE;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
  ENTER;
  return executable ? destroy_graph("executable graph", (Graph *)executable) : INVALID_VALUE;
}
