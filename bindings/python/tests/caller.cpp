// Calls an entry point as PyTorch does: from C++, with a handler further up.
#include <cstdint>
#include <stdexcept>
#include <string>

static thread_local std::string message;

// Each returns the exception's message, or null.
template <typename Call>
static const char *caught(Call call) {
  try {
    call();
    return nullptr;
  } catch (const std::runtime_error &error) {
    return (message = error.what()).c_str();
  }
}

extern "C" {
const char *call_alloc(void *(*alloc)(size_t, int, void *), size_t size, int device, void *stream, void **out) {
  return caught([&] { *out = alloc(size, device, stream); });
}

const char *call_record_stream(void (*record)(void *, void *), void *pointer, void *stream) {
  return caught([&] { record(pointer, stream); });
}

const char *call_set_fraction(void (*set)(double, int), double fraction, int device) {
  return caught([&] { set(fraction, device); });
}

const char *call_hook(void (*hook)()) { return caught(hook); }
}
