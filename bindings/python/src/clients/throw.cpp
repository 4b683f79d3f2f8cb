// Throws the exceptions that Rust cannot.
#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <typeinfo>

namespace {

// As in c10/util/StringUtil.h.
struct SourceLocation {
  const char *function;
  const char *file;
  uint32_t line;
};

// Several times the size of a c10::Error.
constexpr size_t ERROR_BYTES = 4096;

// `except torch.OutOfMemoryError`, and cuDNN's retry with a smaller workspace, catch only
// c10::OutOfMemoryError. It adds nothing to c10::Error, so it can be made from two symbols of the
// PyTorch that is loaded, and the wheel links to no version of it. Returns if they are not there.
void throw_as_pytorch(const std::string &message) {
  void *library = dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return;
  auto *type = static_cast<std::type_info *>(dlsym(library, "_ZTIN3c1016OutOfMemoryErrorE"));
  auto *construct = reinterpret_cast<void (*)(void *, SourceLocation, std::string)>(
      dlsym(library, "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"));
  dlclose(library);
  if (!type || !construct) return;

  void *error = abi::__cxa_allocate_exception(ERROR_BYTES);
  construct(error, {"highwater_torch_alloc", "highwater", 0}, message);
  abi::__cxa_throw(error, type, [](void *error) { static_cast<std::exception *>(error)->~exception(); });
}

}  // namespace

extern "C" [[noreturn]] void highwater_throw(const char *text, size_t len, bool is_out_of_memory) {
  std::string message(text, len);
  if (is_out_of_memory) throw_as_pytorch(message);
  throw std::runtime_error(message);
}
