// Libraries that look the driver up themselves, as cuew does, and the programs and plugins that use them.
#include <dlfcn.h>

#include "job.h"

typedef int Allocate(void *address, size_t bytes);
Allocate *load(void);

#if defined DRIVER
Allocate *load(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW), *context;
    ((int (*)(int))dlsym(driver, "cuInit"))(0);
    ((int (*)(void *, int))dlsym(driver, "cuDevicePrimaryCtxRetain"))(&context, 0);
    ((int (*)(void *))dlsym(driver, "cuCtxSetCurrent"))(context);
    return (Allocate *)dlsym(driver, "cuMemAlloc_v2");
}
#endif

#if defined VARIABLE
Allocate *cuMemAlloc_v2;
void start(void) { cuMemAlloc_v2 = cuMemAlloc_v2 ? NULL : load(); }
#elif defined FORWARDER
static Allocate *next;
void start(void) { next = load(); }
int cuMemAlloc_v2(void *address, size_t bytes) { return next(address, bytes); }
#elif defined USER
extern Allocate USER;
void start(void);
void run(void) {
    start();
    printf("%d ", cuMemAlloc_v2(&(void *){0}, 2 * MIB));
}
#endif

#if defined PROGRAM
int main(void) { run(); }
#endif
