// What the files of the CUDA runtime's test double share.
//
// It is preloaded in front of the real runtime, and keeps no state of its own but each thread's last error.
// The two APIs give their statuses the same numbers, and their streams, events and graphs the same handles.
#pragma once

#include <cuda_runtime_api.h>

#include "cuda_double.h"

// Keeps a failure for `cudaGetLastError`, and returns the status.
cudaError_t noted(int status);
// Makes the first device's primary context current, if the thread has none.
int ensure_context(void);
int primary_context(int device, CUcontext *context);
// Pushes the context of a stream, which may be another device's.
int push_context_of(cudaStream_t stream);
// Returns `status`.
int pop_context(int status);

#define IN_CONTEXT(call) noted(ensure_context() ?: (int)(call))
#define IN_CONTEXT_OF(stream, call) noted(push_context_of(stream) ?: pop_context(call))
