// The CUDA test double: launches. It compiles nothing, and every module has one kernel,
// `fill(unsigned char *values, size_t count, unsigned char value)`.
#include <string.h>

#include "cuda_double.h"

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  ENTER;
  Card *card;
  TRY(image ? current_card(&card) : INVALID_VALUE);
  *module = new_handle("module", 1);
  return OK;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER;
  check_handle("module", module);
  retire_handle(module);
  return OK;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  ENTER;
  check_handle("module", module);
  *function = (CUfunction)module;
  return strcmp(name, "fill") ? CUDA_ERROR_NOT_FOUND : OK;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters,
                        void **extra) {
  check_handle("module", function);
  if (!(grid_x && grid_y && grid_z && block_x && block_y && block_z) || shared_bytes || extra) return INVALID_VALUE;
  return cuMemsetD8Async(*(CUdeviceptr *)parameters[0], *(unsigned char *)parameters[2], *(size_t *)parameters[1], stream);
}

int launch_nothing(CUstream handle) {
  ENTER_STREAM(handle);
  return submit(stream, (Work){}, NULL);
}
