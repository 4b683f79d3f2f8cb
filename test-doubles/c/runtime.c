// The CUDA runtime's test double: errors, devices and contexts.
#include "runtime.h"

#include <pthread.h>

static _Thread_local cudaError_t last_error;

cudaError_t noted(int status) {
  if (status && status != NOT_READY) last_error = status;
  return status;
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

static int start(void) { return is_initialized ? OK : cuInit(0); }

int primary_context(int device, CUcontext *context) {
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  static _Atomic CUcontext retained[MAX_CARDS];
  if (device < 0 || device >= MAX_CARDS) return INVALID_DEVICE;
  if ((*context = retained[device])) return OK;
  pthread_mutex_lock(&lock);
  int status = (*context = retained[device]) ? OK : start() ?: (int)cuDevicePrimaryCtxRetain(context, device);
  if (!status) retained[device] = *context;
  pthread_mutex_unlock(&lock);
  return status;
}

static int use_device(int device) {
  CUcontext context;
  TRY(primary_context(device, &context));
  return context == current_context() ? OK : cuCtxSetCurrent(context);
}

int ensure_context(void) { return current_context() ? OK : use_device(0); }

int push_context_of(cudaStream_t stream) {
  CUcontext context;
  TRY(ensure_context());
  TRY(cuStreamGetCtx(stream, &context));
  return cuCtxPushCurrent(context);
}

int pop_context(int status) {
  cuCtxPopCurrent(NULL);
  return status;
}

cudaError_t cudaSetDevice(int device) { return noted(use_device(device)); }

cudaError_t cudaGetDevice(int *device) {
  CUcontext context = current_context();
  *device = context ? context->card->ordinal : 0;
  return context ? cudaSuccess : noted(start());
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = 0;
  return noted(start() ?: (int)cuDeviceGetCount(count));
}

cudaError_t cudaDriverGetVersion(int *version) { return noted(cuDriverGetVersion(version)); }

cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
  return noted(start() ?:
               (int)cuGetProcAddress(name, function, version, flags, (CUdriverProcAddressQueryResult *)result));
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  return noted(start() ?: (int)cuDeviceGetAttribute(value, attribute, device));
}

cudaError_t cudaDeviceGetPCIBusId(char *text, int len, int device) {
  return noted(start() ?: (int)cuDeviceGetPCIBusId(text, len, device));
}

cudaError_t cudaDeviceSynchronize(void) { return IN_CONTEXT(cuCtxSynchronize()); }

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
  return noted(start() ?: (int)cuDeviceCanAccessPeer(can, device, peer));
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  CUcontext context;
  return IN_CONTEXT(primary_context(peer, &context) ?: (int)cuCtxEnablePeerAccess(context, flags));
}
