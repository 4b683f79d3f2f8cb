// A program that runs plugins; with PLUGIN, TAIL or WEAK, one that links to a runtime; and with RUNTIME, another maker's HIP.
#include <dlfcn.h>

#include "job.h"

int hipMalloc(void **address, size_t bytes);

#if defined RUNTIME
int hipMalloc(void **, size_t) { return 77; }
#elif defined PLUGIN
void run(void) { printf("%d ", hipMalloc(&(void *){0}, 2 * MIB)); }
#elif defined TAIL
static void *address;
void run(void) { hipMalloc(&address, 2 * MIB); }
#elif defined WEAK
#pragma weak hipMalloc
void run(void) { OK(!hipMalloc || hipMalloc(&(void *){0}, 2 * MIB)); }
#else
int main(int, char **words) {
    for (void *plugin = NULL; *++words;) {
        if (strcmp(*words, "close") == 0) OK(dlclose(plugin));
        else ((void (*)(void))dlsym(plugin = dlopen(*words, RTLD_NOW), "run"))();
    }
}
#endif
