// The CUDA test double: finding its functions by name.
#include <dlfcn.h>
#include <stdio.h>

#include "cuda_double.h"

// The double has one version of each function, and gives that whichever is asked for.
CUresult cuGetProcAddress(const char *name, void **function, int, cuuint64_t, CUdriverProcAddressQueryResult *result) {
  static const char *const SUFFIXES[] = {"_v4", "_v3", "_v2", ""};
  Dl_info self;
  dladdr(cuGetProcAddress, &self);
  void *library = dlopen(self.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  *function = NULL;
  for (size_t i = 0; !*function && i < sizeof SUFFIXES / sizeof *SUFFIXES; i++) {
    char symbol[128];
    snprintf(symbol, sizeof symbol, "%s%s", name, SUFFIXES[i]);
    *function = dlsym(library, symbol);
  }
  dlclose(library);
  if (result) *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return OK;
}

// PyTorch insists on finding these, but calls them only for collectives.
CUresult cuMemsetD32Async(CUdeviceptr, unsigned, size_t, CUstream) { return NOT_SUPPORTED; }
CUresult cuStreamWriteValue32(CUstream, CUdeviceptr, cuuint32_t, unsigned) { return NOT_SUPPORTED; }
// Older releases ask for it with no version.
#undef cuStreamWriteValue32
CUresult cuStreamWriteValue32(CUstream, CUdeviceptr, cuuint32_t, unsigned) { return NOT_SUPPORTED; }
