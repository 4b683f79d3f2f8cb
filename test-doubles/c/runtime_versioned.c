// The runtime's functions that differ between CUDA 12 and 13. It is compiled against the headers of each, which give
// those of 12 the suffix _v2.
#include <cuda.h>
#include <cuda_runtime_api.h>

// As in runtime.h, which is written for 13.
cudaError_t noted(int status);

static int attribute_of(int device, CUdevice_attribute attribute) {
  int value = 0;
  cuDeviceGetAttribute(&value, attribute, device);
  return value;
}

static int describe(struct cudaDeviceProp *properties, int device) {
#define ASK(name) attribute_of(device, CU_DEVICE_ATTRIBUTE_##name)
  *properties = (struct cudaDeviceProp){
      .major = ASK(COMPUTE_CAPABILITY_MAJOR),
      .minor = ASK(COMPUTE_CAPABILITY_MINOR),
      .multiProcessorCount = ASK(MULTIPROCESSOR_COUNT),
      .warpSize = ASK(WARP_SIZE),
      .maxThreadsPerBlock = ASK(MAX_THREADS_PER_BLOCK),
      .maxThreadsPerMultiProcessor = ASK(MAX_THREADS_PER_MULTIPROCESSOR),
      .maxBlocksPerMultiProcessor = ASK(MAX_BLOCKS_PER_MULTIPROCESSOR),
      .maxThreadsDim = {ASK(MAX_BLOCK_DIM_X), ASK(MAX_BLOCK_DIM_Y), ASK(MAX_BLOCK_DIM_Z)},
      .maxGridSize = {ASK(MAX_GRID_DIM_X), ASK(MAX_GRID_DIM_Y), ASK(MAX_GRID_DIM_Z)},
      .regsPerBlock = ASK(MAX_REGISTERS_PER_BLOCK),
      .regsPerMultiprocessor = ASK(MAX_REGISTERS_PER_MULTIPROCESSOR),
      .sharedMemPerBlock = ASK(MAX_SHARED_MEMORY_PER_BLOCK),
      .sharedMemPerBlockOptin = ASK(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
      .sharedMemPerMultiprocessor = ASK(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
      .l2CacheSize = ASK(L2_CACHE_SIZE),
      .memoryBusWidth = ASK(GLOBAL_MEMORY_BUS_WIDTH),
      .pciBusID = ASK(PCI_BUS_ID),
      .integrated = ASK(INTEGRATED),
      .unifiedAddressing = ASK(UNIFIED_ADDRESSING),
      .ipcEventSupported = ASK(IPC_EVENT_SUPPORTED),
  };
#undef ASK
  return cuDeviceGetName(properties->name, sizeof properties->name, device)
             ?: cuDeviceGetUuid_v2(&properties->uuid, device) ?: cuDeviceTotalMem(&properties->totalGlobalMem, device);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  return cudaGetDeviceCount(&(int){0}) ?: noted(describe(properties, device));
}

#if CUDART_VERSION < 13000
#undef cudaStreamGetCaptureInfo
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, enum cudaStreamCaptureStatus *, unsigned long long *, cudaGraph_t *,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **, size_t *);

cudaError_t cudaStreamGetCaptureInfo_v2(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                        unsigned long long *id, cudaGraph_t *graph, const cudaGraphNode_t **tips,
                                        size_t *tip_count) {
  return cudaStreamGetCaptureInfo(stream, status, id, graph, tips, NULL, tip_count);
}
#endif
