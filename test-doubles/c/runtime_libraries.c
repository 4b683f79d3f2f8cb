// The CUDA runtime's test double: enough of cuBLAS and cuDNN for PyTorch to take their workspaces.
//
// The real libraries cannot start on the driver's double. Their headers come in packages of hundreds of megabytes,
// so each function here declares only the leading parameters that it reads.
#include <stdlib.h>

#include "runtime.h"

enum { CUBLAS_EXECUTION_FAILED = 13, CUDNN_EXECUTION_FAILED = 5000 };

typedef struct Library {
  cudaStream_t stream;
} Library;

#define CREATES(name) \
  int name(Library **library) { return *library = calloc(1, sizeof **library), ensure_context(); }
#define SETS_STREAM(name) \
  int name(Library *library, cudaStream_t stream) { return library->stream = stream, OK; }
#define LAUNCHES(name, failure) \
  int name(Library *library) { return launch_nothing(library->stream) ? failure : OK; }
#define IGNORES(name) \
  int name(void) { return OK; }

CREATES(cublasCreate_v2)
CREATES(cublasLtCreate)
SETS_STREAM(cublasSetStream_v2)
IGNORES(cublasDestroy_v2)
IGNORES(cublasLtDestroy)
IGNORES(cublasSetWorkspace_v2)
IGNORES(cublasSetMathMode)
IGNORES(cublasSetPointerMode_v2)
LAUNCHES(cublasSgemm_v2, CUBLAS_EXECUTION_FAILED)
LAUNCHES(cublasSgemv_v2, CUBLAS_EXECUTION_FAILED)
LAUNCHES(cublasSgemmStridedBatched, CUBLAS_EXECUTION_FAILED)
LAUNCHES(cublasGemmEx, CUBLAS_EXECUTION_FAILED)
LAUNCHES(cublasGemmStridedBatchedEx, CUBLAS_EXECUTION_FAILED)

int cublasGetMathMode(Library *, int *mode) { return *mode = 0, OK; }

int cublasLtMatmulAlgoGetHeuristic(Library *, void *, void *, void *, void *, void *, void *, int, void *, int *found) {
  return *found = 1, OK;
}

int cublasLtMatmul(Library *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *,
                   void *, void *, size_t, cudaStream_t stream) {
  return launch_nothing(stream) ? CUBLAS_EXECUTION_FAILED : OK;
}

// Only forward convolutions, through the calls that PyTorch makes if TORCH_CUDNN_V8_API_DISABLED is 1.

CREATES(cudnnCreate)
SETS_STREAM(cudnnSetStream)
LAUNCHES(cudnnConvolutionForward, CUDNN_EXECUTION_FAILED)

// The first algorithm needs no workspace, and the others need 4 MiB, 16 MiB, 64 MiB and so on.
static size_t workspace_bytes(int algorithm) { return algorithm ? MIB << 2 * algorithm : 0; }

int cudnnGetConvolutionForwardWorkspaceSize(Library *, void *, void *, void *, void *, int algorithm, size_t *bytes) {
  return *bytes = workspace_bytes(algorithm), OK;
}

// `cudnnConvolutionFwdAlgoPerf_t`.
typedef struct Trial {
  int algorithm, status;
  float milliseconds;
  size_t workspace_bytes;
  int is_deterministic, math_type, reserved[3];
} Trial;

// The fastest is the one with the largest workspace that fits.
int cudnnFindConvolutionForwardAlgorithmEx(Library *, void *, void *, void *, void *, void *, void *, void *, int,
                                           int *found, Trial *trials, void *, size_t given_bytes) {
  int best = 0;
  while (workspace_bytes(best + 1) <= given_bytes) best++;
  *trials = (Trial){best, OK, 1, workspace_bytes(best), .is_deterministic = true};
  return *found = 1, OK;
}

int cudnnGetConvolutionForwardAlgorithm_v7(Library *, void *, void *, void *, void *, int, int *found, Trial *trials) {
  *trials = (Trial){.is_deterministic = true};
  return *found = 1, OK;
}
