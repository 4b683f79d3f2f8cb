// Uses the library as a C program would. Needs the CUDA and ROCm test doubles on the library path.
#include <highwater.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MIB (UINT64_C(1) << 20)
#define CHECK(condition) check(condition, #condition, __LINE__)
#define OK(call) CHECK((call) == HIGHWATER_STATUS_OK)
#define FAILS(call, status, words) CHECK((call) == HIGHWATER_STATUS_##status && strstr(highwater_last_error(), words))
#define REFUSES_NULL(call) FAILS(call, INVALID_ARGUMENT, "is null")

static void check(bool holds, const char *condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s\nlast error: %s\n", line, condition, highwater_last_error());
  exit(1);
}

static HighwaterStats stats_of(const HighwaterDevice *device) {
  HighwaterStats stats = {.struct_size = sizeof stats};
  OK(highwater_device_stats(device, &stats));
  return stats;
}

static void devices_are_listed_and_described(void) {
  uint64_t count, total, value = 7;
  HighwaterDevice *cpu, *none = NULL;
  char *text;
  OK(highwater_device_count(&count));
  FAILS(highwater_device_at(count, &none), NO_DEVICE, "no device");
  FAILS(highwater_device_open("abacus:0", &none), NO_DEVICE, "abacus");
  FAILS(highwater_device_open("\xff", &none), INVALID_ARGUMENT, "UTF-8");
  CHECK(!none);
  OK(highwater_device_at(count - 1, &cpu));
  OK(highwater_device_id(cpu, &text));
  CHECK(!strcmp(text, "cpu"));
  OK(highwater_text_free(text));

  OK(highwater_device_attr_int(cpu, "total_global_memory", &total));
  OK(highwater_device_attr_text(cpu, "total_global_memory", &text));
  CHECK(strtoull(text, NULL, 10) == total);
  OK(highwater_text_free(text));
  FAILS(highwater_device_attr_int(cpu, "gcn_arch", &value), UNKNOWN, "gcn_arch");
  FAILS(highwater_device_attr_int(cpu, "colour", &value), INVALID_ARGUMENT, "warp_size");
  CHECK(value == 7);

  HighwaterReading reading = {.struct_size = sizeof reading};
  OK(highwater_device_memory(cpu, &reading));
  CHECK(reading.total_bytes == total && reading.has_available_bytes && reading.available_bytes < total);
  CHECK(reading.is_host_memory && reading.source[0] && !reading.borrowed_from[0]);
  OK(highwater_device_free(cpu));
}

static void the_cuda_double_has_dimensions(void) {
  HighwaterDevice *gpu;
  uint64_t x, y, z;
  OK(highwater_device_open("cuda:0", &gpu));
  OK(highwater_device_attr_dims(gpu, "max_thread_dimensions", &x, &y, &z));
  CHECK(x == 1024 && y == 512 && z == 64);
  FAILS(highwater_device_attr_dims(gpu, "warp_size", &x, &y, &z), INVALID_ARGUMENT, "no dimensions");
  FAILS(highwater_device_attr_int(gpu, "device_name", &x), INVALID_ARGUMENT, "not a number");
  OK(highwater_device_free(gpu));
}

static void bytes_survive_copies(const char *id) {
  HighwaterDevice *device, *cpu;
  HighwaterBuffer *there, *here;
  uint64_t len, address;
  char text[8];
  OK(highwater_device_open(id, &device));
  OK(highwater_device_open("cpu", &cpu));
  OK(highwater_device_alloc(device, 8, &there));
  OK(highwater_device_alloc(cpu, 8, &here));
  CHECK(stats_of(device).allocated_by_kind[strcmp(id, "cpu") ? HIGHWATER_KIND_DEVICE : HIGHWATER_KIND_HOST] > 0);
  OK(highwater_buffer_fill(there, 0, 8, '~'));
  OK(highwater_buffer_write(there, 2, "tide", 4));
  OK(highwater_buffer_copy(here, 0, there, 1, 6));
  OK(highwater_device_sync(device));
  OK(highwater_device_free(device));
  OK(highwater_device_free(cpu));

  OK(highwater_buffer_read(there, 0, text, 8));
  CHECK(!memcmp(text, "~~tide~~", 8));
  OK(highwater_buffer_len(here, &len));
  OK(highwater_buffer_address(here, &address));
  CHECK(len == 8 && !memcmp((void *)(uintptr_t)address, "~tide~", 6));
  FAILS(highwater_buffer_read(there, 4, text, 8), OUT_OF_RANGE, "offset 4");
  FAILS(highwater_buffer_write(there, 0, text, UINT64_MAX), INVALID_ARGUMENT, "that long");
  FAILS(highwater_buffer_copy(there, 0, there, 4, 4), INVALID_ARGUMENT, "same buffer");
  OK(highwater_buffer_free(there));
  OK(highwater_buffer_free(here));
}

static void add_weights(const HighwaterTagStats *tag, void *sum) {
  if (!strcmp(tag->name, "weights")) *(uint64_t *)sum += tag->allocated_bytes;
}

static void add_persistent(const HighwaterBlockStats *block, void *sum) {
  if (block->is_persistent) *(uint64_t *)sum += block->allocated_bytes;
}

static void a_pool_says_what_holds_it_and_why_it_ran_out(void) {
  HighwaterDevice *device;
  HighwaterPool *pool, *persistent, *weights;
  HighwaterBuffer *kept, *scratch = NULL;
  HighwaterPoolOptions options = {.struct_size = sizeof options, .limit_bytes = 100 * MIB, .backing = "pages"};
  OK(highwater_device_simulate(8192 * MIB, &device));
  OK(highwater_pool_create(device, &options, &pool));
  OK(highwater_pool_persistent(pool, &persistent));
  OK(highwater_pool_tagged(persistent, "weights", &weights));
  OK(highwater_pool_alloc(weights, 60 * MIB, &kept));

  HighwaterFit fit = {.struct_size = sizeof fit};
  const uint64_t sizes[] = {30 * MIB, 20 * MIB};
  OK(highwater_device_will_fit(device, sizes, 2, &fit));
  CHECK(fit.answer == HIGHWATER_ANSWER_YES);
  OK(highwater_pool_will_fit(pool, sizes, 2, &fit));
  CHECK(fit.answer == HIGHWATER_ANSWER_NO && fit.cause == HIGHWATER_CAUSE_LIMIT && fit.shortfall_bytes == 10 * MIB);

  HighwaterShortage shortage = {.struct_size = sizeof shortage};
  FAILS(highwater_pool_alloc(pool, 44 * MIB, &scratch), OUT_OF_MEMORY, "weights");
  OK(highwater_last_shortage(&shortage));
  CHECK(!scratch && shortage.cause == HIGHWATER_CAUSE_LIMIT && shortage.requested_bytes == 44 * MIB);
  CHECK(shortage.has_shortfall_bytes && shortage.shortfall_bytes == 4 * MIB);
  FAILS(highwater_pool_alloc(pool, UINT64_MAX, &scratch), TOO_LARGE, "too large");
  const char *message = highwater_last_error();
  FAILS(highwater_last_shortage(&shortage), UNKNOWN, "too large");
  CHECK(strstr(message, "too large"));

  OK(highwater_pool_reserve(pool, 30 * MIB));
  OK(highwater_pool_alloc(pool, 20 * MIB, &scratch));
  HighwaterPoolStats held = {.struct_size = sizeof held};
  OK(highwater_pool_stats(pool, &held));
  CHECK(held.uses_pages && held.has_limit_bytes && held.limit_bytes == 100 * MIB && held.idle_bytes == 10 * MIB);
  CHECK(held.allocated_bytes == 80 * MIB && held.persistent_allocated_bytes == 60 * MIB);
  uint64_t tagged = 0, in_blocks = 0;
  OK(highwater_device_tags(device, add_weights, &tagged));
  OK(highwater_pool_blocks(pool, add_persistent, &in_blocks));
  CHECK(tagged == 60 * MIB && in_blocks == 60 * MIB);

  OK(highwater_buffer_free(scratch));
  OK(highwater_pool_trim(pool));
  CHECK(stats_of(device).peak_allocated_bytes == 80 * MIB);
  OK(highwater_device_reset_peak_allocated(device));
  CHECK(stats_of(device).peak_allocated_bytes == 60 * MIB && stats_of(device).peak_reserved_bytes == 90 * MIB);
  OK(highwater_device_reset_peak_reserved(device));
  CHECK(stats_of(device).peak_reserved_bytes == 60 * MIB);

  OK(highwater_pool_free(pool));
  OK(highwater_pool_free(persistent));
  OK(highwater_pool_free(weights));
  OK(highwater_buffer_free(kept));
  CHECK(stats_of(device).reserved_bytes == 0);
  OK(highwater_device_free(device));
}

// They lie on the heap, where valgrind sees a step past their end.
static void structs_of_an_older_header_are_served(void) {
  HighwaterDevice *device;
  HighwaterPool *pool;
  OK(highwater_device_simulate(64 * MIB, &device));
  uint64_t *old = calloc(2, sizeof *old);
  old[0] = offsetof(HighwaterPoolOptions, limit_fraction), old[1] = 4 * MIB;
  OK(highwater_pool_create(device, (HighwaterPoolOptions *)old, &pool));
  old[1] = 0;
  OK(highwater_pool_stats(pool, (HighwaterPoolStats *)old));
  CHECK(old[0] == 16 && old[1] == 4 * MIB);
  free(old);

  HighwaterStats unset = {0}, newer = {.struct_size = sizeof newer + 8};
  FAILS(highwater_device_stats(device, &unset), INVALID_ARGUMENT, "struct_size");
  FAILS(highwater_device_stats(device, &newer), INVALID_ARGUMENT, "no older");
  OK(highwater_pool_free(pool));
  OK(highwater_device_free(device));
}

static void null_is_an_error(void) {
  HighwaterDevice *device;
  HighwaterBuffer *buffer;
  HighwaterPool *pool;
  HighwaterFit fit = {.struct_size = sizeof fit};
  uint64_t number;
  OK(highwater_device_simulate(64 * MIB, &device));
  REFUSES_NULL(highwater_device_alloc(device, 8, NULL));
  CHECK(stats_of(device).allocations == 0);
  OK(highwater_device_alloc(device, 8, &buffer));
  REFUSES_NULL(highwater_device_count(NULL));
  REFUSES_NULL(highwater_device_open(NULL, &device));
  REFUSES_NULL(highwater_device_memory(device, NULL));
  REFUSES_NULL(highwater_device_attr_int(NULL, "exist", &number));
  REFUSES_NULL(highwater_device_attr_int(device, NULL, &number));
  REFUSES_NULL(highwater_device_will_fit(device, NULL, 1, &fit));
  REFUSES_NULL(highwater_device_tags(device, NULL, NULL));
  REFUSES_NULL(highwater_pool_create(device, NULL, &pool));
  REFUSES_NULL(highwater_buffer_write(buffer, 0, NULL, 8));
  REFUSES_NULL(highwater_buffer_read(buffer, 0, NULL, 8));
  REFUSES_NULL(highwater_buffer_copy(buffer, 0, NULL, 0, 8));
  REFUSES_NULL(highwater_buffer_copy(NULL, 0, NULL, 0, 8));
  REFUSES_NULL(highwater_buffer_free(NULL));
  REFUSES_NULL(highwater_pool_free(NULL));
  REFUSES_NULL(highwater_device_free(NULL));
  REFUSES_NULL(highwater_text_free(NULL));
  OK(highwater_buffer_free(buffer));
  OK(highwater_device_free(device));
}

static void calls_work_at_exit(void) { CHECK(highwater_device_sync(NULL) == HIGHWATER_STATUS_INVALID_ARGUMENT); }

int main(void) {
  CHECK(!strcmp(highwater_last_error(), ""));
  atexit(calls_work_at_exit);
  devices_are_listed_and_described();
  the_cuda_double_has_dimensions();
  bytes_survive_copies("cpu");
  bytes_survive_copies("cuda:0");
  bytes_survive_copies("rocm:0");
  a_pool_says_what_holds_it_and_why_it_ran_out();
  structs_of_an_older_header_are_served();
  null_is_an_error();
  puts("the C client passed");
}
