// The handles that are live.
#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

typedef struct Handle {
  const void *address;
  const char *kind;
} Handle;

static void *handles;

static int compare(const void *left, const void *right) {
  const Handle *a = left, *b = right;
  return (a->address > b->address) - (a->address < b->address);
}

void add_handle(const char *kind, const void *address) {
  Handle *handle = malloc(sizeof *handle);
  *handle = (Handle){address, kind};
  tsearch(handle, &handles, compare);
}

void *new_handle(const char *kind, size_t bytes) {
  void *object = calloc(1, bytes);
  add_handle(kind, object);
  return object;
}

void check_handle(const char *kind, const void *address) {
  Handle **found = tfind(&(Handle){.address = address}, &handles, compare);
  if (!found || strcmp((*found)->kind, kind)) misuse("%p is not a live %s", address, kind);
}

void retire_handle(void *address) {
  Handle *handle = *(Handle **)tfind(&(Handle){.address = address}, &handles, compare);
  tdelete(handle, &handles, compare);
  free(handle);
}
