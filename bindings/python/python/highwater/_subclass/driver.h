// The CUDA driver's functions. PyTorch does not link to the driver, and nor may we.
#pragma once

#include <c10/util/Exception.h>
#include <cuda.h>
#include <dlfcn.h>

// The argument may be a macro that adds a version.
#define HIGHWATER_DRIVER(function) \
  reinterpret_cast<decltype(&function)>(highwater::driver_symbol(C10_STRINGIZE(function)))

namespace highwater {

inline void *driver_symbol(const char *name) {
  static void *driver = dlopen("libcuda.so.1", RTLD_LAZY);
  void *symbol = driver ? dlsym(driver, name) : nullptr;
  TORCH_CHECK(symbol, "the CUDA driver has no ", name);
  return symbol;
}

}  // namespace highwater
