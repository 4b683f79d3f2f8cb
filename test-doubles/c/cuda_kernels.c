// The CUDA test double: launches. It compiles nothing. A module of text has one kernel,
// `fill(unsigned char *values, size_t count, unsigned char value)`. A compiled one has any, and they compute nothing.
#include <string.h>

#include "cuda_double.h"

struct CUmod_st {
  bool is_compiled;
};

static int load(CUmodule *module, bool is_compiled) {
  *module = new_handle("module", sizeof **module);
  (*module)->is_compiled = is_compiled;
  return OK;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  ENTER;
  Card *card;
  TRY(image ? current_card(&card) : INVALID_VALUE);
  return load(module, !strncmp(image, "\177ELF", 4));
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
  ENTER_CONTEXT;
  return path ? load(module, true) : INVALID_VALUE;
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
  return module->is_compiled || !strcmp(name, "fill") ? OK : NOT_FOUND;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction) {
  *value =
      attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return OK;
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return OK; }

CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return OK; }

// Triton's launcher links to these, but calls them only for kernels that print.
CUresult cuCtxGetLimit(size_t *, CUlimit) { return CUDA_ERROR_UNSUPPORTED_LIMIT; }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_ERROR_UNSUPPORTED_LIMIT; }

int launch_nothing(CUstream handle) {
  ENTER_STREAM(handle);
  return submit(stream, (Work){}, NULL);
}

static int inspect(CUfunction function, bool *is_compiled) {
  ENTER;
  check_handle("module", function);
  *is_compiled = ((CUmodule)function)->is_compiled;
  return OK;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream, void **parameters,
                        void **extra) {
  bool is_compiled;
  TRY(grid_x && grid_y && grid_z && block_x && block_y && block_z ? inspect(function, &is_compiled) : INVALID_VALUE);
  if (is_compiled) return launch_nothing(stream);
  if (shared_bytes || extra) return INVALID_VALUE;
  CUdeviceptr values = *(CUdeviceptr *)parameters[0];
  return cuMemsetD8Async(values, *(unsigned char *)parameters[2], *(size_t *)parameters[1], stream);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **parameters, void **extra) {
  return cuLaunchKernel(function, launch->gridDimX, launch->gridDimY, launch->gridDimZ, launch->blockDimX,
                        launch->blockDimY, launch->blockDimZ, launch->sharedMemBytes, launch->hStream, parameters,
                        extra);
}
