// CUDA's and HIP's handles, in a program's own calls to the test doubles.
#include <dlfcn.h>

#include "check.h"

// A vendor's calls, and ours for it.
typedef struct {
  const char *id;
  int (*create)(void **stream, unsigned flags);
  int (*destroy)(void *stream);
  int (*fill)(uint64_t address, unsigned char value, size_t bytes, void *stream);
  HighwaterStatus (*raw_stream)(const HighwaterStream *, void **);
  HighwaterStatus (*adopt)(const HighwaterDevice *, void *, void *, void (*)(void *), HighwaterStream **);
  void *own_stream;
} Vendor;

static void load(const char *library, const char *name, void *function) {
  void *symbol = dlsym(dlopen(library, RTLD_NOW), name);
  CHECK(symbol);
  memcpy(function, &symbol, sizeof symbol);
}

static void destroy_own_stream(void *context) {
  Vendor *vendor = context;
  CHECK(!vendor->destroy(vendor->own_stream));
  vendor->own_stream = NULL;
}

static void work_on_our_stream_is_waited_for(Vendor *vendor) {
  HighwaterDevice *device = open_device(vendor->id);
  HighwaterPool *pool = pool_on(vendor->id, 0, NULL);
  HighwaterBuffer *buffer = holding(pool, "tide");
  HighwaterStream *stream;
  void *raw;
  OK(highwater_device_create_stream(device, &stream));
  OK(vendor->raw_stream(stream, &raw));
  OK(highwater_buffer_use_on(buffer, stream));
  CHECK(raw && !vendor->fill(address_of(buffer), '~', 2, raw));
  CHECK(reads(buffer, 0, "~~de"));

  CHECK(!vendor->fill(address_of(buffer), '~', 4, raw));
  OK(highwater_buffer_free(buffer));
  CHECK(stats_of(device).awaiting_bytes > 0 && pool_stats_of(pool).awaiting_bytes == stats_of(device).awaiting_bytes);
  OK(highwater_stream_free(stream));
  OK(highwater_pool_free(pool));
  OK(highwater_device_free(device));
}

static void an_adopted_stream_is_destroyed_once_nothing_uses_it(Vendor *vendor) {
  HighwaterDevice *device = open_device(vendor->id), *cpu = open_device("cpu");
  HighwaterPool *pool = pool_on(vendor->id, 0, NULL), *on_stream;
  HighwaterStream *stream;
  void *raw;
  CHECK(!vendor->create(&vendor->own_stream, 1));
  FAILS(vendor->adopt(cpu, vendor->own_stream, vendor, destroy_own_stream, &stream), INVALID_ARGUMENT, "does not belong");
  REFUSES_NULL(vendor->adopt(device, vendor->own_stream, vendor, destroy_own_stream, NULL));
  OK(vendor->adopt(device, vendor->own_stream, vendor, destroy_own_stream, &stream));
  OK(vendor->raw_stream(stream, &raw));
  OK(highwater_pool_on_stream(pool, stream, &on_stream));
  OK(highwater_stream_free(stream));

  HighwaterBuffer *buffer = holding(on_stream, "tide");
  CHECK(raw && raw == vendor->own_stream && !vendor->fill(address_of(buffer), '~', 2, raw));
  CHECK(reads(buffer, 0, "~~de"));
  OK(highwater_pool_free(on_stream));
  OK(highwater_pool_free(pool));
  CHECK(vendor->own_stream);
  OK(highwater_buffer_free(buffer));
  CHECK(!vendor->own_stream);
  OK(highwater_device_free(device));
  OK(highwater_device_free(cpu));
}

static void a_host_buffer_whose_wait_failed_is_never_lent_again(void) {
  enum { ILLEGAL_ADDRESS = 700 };
  void (*fail)(const char *call, int status), *data = NULL;
  load("libcuda.so.1", "double_fail", &fail);
  HighwaterDevice *device = open_device("cuda:1");
  HighwaterPool *pool = pool_on("cuda:1", 0, NULL);
  HighwaterBuffer *buffer = holding(pool, "tide");
  HighwaterHostBuffer *host;
  HighwaterStream *stream;
  bool is_done;
  OK(highwater_device_default_stream(device, &stream));
  OK(highwater_pool_alloc_pinned(pool, 4, &host));
  OK(highwater_stream_download(stream, host, 0, buffer, 0, 4));
  fail("cuEventSynchronize", ILLEGAL_ADDRESS);
  FAILS(highwater_host_buffer_data(host, &data), DRIVER, "cuEventSynchronize");
  CHECK(highwater_last_error_is_device_lost());
  FAILS(highwater_host_buffer_data(host, &data), DRIVER, "free it");
  FAILS(highwater_host_buffer_is_done(host, &is_done), DRIVER, "free it");
  CHECK(!data);
  OK(highwater_host_buffer_free(host));
  OK(highwater_buffer_free(buffer));
  OK(highwater_stream_free(stream));
  OK(highwater_pool_free(pool));
  OK(highwater_device_free(device));
}

void cuda_rocm(void) {
  Vendor cuda = {.id = "cuda:0", .raw_stream = highwater_cuda_stream, .adopt = highwater_cuda_adopt_stream};
  Vendor rocm = {.id = "rocm:1", .raw_stream = highwater_rocm_stream, .adopt = highwater_rocm_adopt_stream};
  int (*push_context)(void *), (*set_device)(int);
  load("libcuda.so.1", "cuCtxPushCurrent_v2", &push_context);
  load("libcuda.so.1", "cuStreamCreate", &cuda.create);
  load("libcuda.so.1", "cuStreamDestroy_v2", &cuda.destroy);
  load("libcuda.so.1", "cuMemsetD8Async", &cuda.fill);
  load("libamdhip64.so", "hipSetDevice", &set_device);
  load("libamdhip64.so", "hipStreamCreateWithFlags", &rocm.create);
  load("libamdhip64.so", "hipStreamDestroy", &rocm.destroy);
  load("libamdhip64.so", "hipMemsetD8Async", &rocm.fill);

  HighwaterDevice *nvidia = open_device(cuda.id), *amd = open_device(rocm.id);
  int32_t ordinal;
  void *context;
  OK(highwater_cuda_ordinal(nvidia, &ordinal));
  OK(highwater_cuda_context(nvidia, &context));
  CHECK(ordinal == 0 && !push_context(context));
  OK(highwater_rocm_ordinal(amd, &ordinal));
  FAILS(highwater_cuda_ordinal(amd, &ordinal), INVALID_ARGUMENT, "does not belong to the cuda backend");
  CHECK(ordinal == 1 && !set_device(ordinal));
  OK(highwater_device_free(nvidia));
  OK(highwater_device_free(amd));

  work_on_our_stream_is_waited_for(&cuda);
  work_on_our_stream_is_waited_for(&rocm);
  an_adopted_stream_is_destroyed_once_nothing_uses_it(&cuda);
  an_adopted_stream_is_destroyed_once_nothing_uses_it(&rocm);
  a_host_buffer_whose_wait_failed_is_never_lent_again();
}
