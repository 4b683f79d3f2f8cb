// What a name leads to must not change. This is both a program and, with LIBRARY, a library that it links to.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "job.h"

#ifdef LIBRARY
// These stand in front of the C library's.
size_t strlen(const char *text) { return ((size_t (*)(const char *))dlsym(RTLD_NEXT, "strlen"))(text); }
int atoi(const char *text) { return 1 + ((int (*)(const char *))dlsym(RTLD_NEXT, "atoi"))(text); }

// As in hipew, it is a variable.
int (*hipMalloc)(const char *);
int load(void) { return hipMalloc == NULL && (hipMalloc = atoi)("0"); }
#else
int hipFree(void *) __attribute__((weak));
int load(void) __attribute__((weak));

int main(int, char **words) {
    void *missing = dlsym(RTLD_DEFAULT, "cuMemAlloc_v2");
    int is_absent = !missing && dlerror() && !hipFree;
    printf("%d %d %d\n", atoi(words[1]), is_absent, load && load());
}
#endif
