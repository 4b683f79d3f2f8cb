// Looks a name up while another thread, which waits for that, is going through the list of libraries.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include "job.h"

static sem_t is_walking, is_found;

static int visit(struct dl_phdr_info *, size_t, void *) { return sem_post(&is_walking), sem_wait(&is_found), 1; }
static void *walk(void *) { return dl_iterate_phdr(visit, NULL), NULL; }

int main(int, char **words) {
    pthread_t thread;
    alarm(30);
    OK(sem_init(&is_walking, 0, 0) || sem_init(&is_found, 0, 0));
    OK(dlclose(dlopen(NULL, RTLD_NOW)) || !dlopen(words[1], RTLD_NOW));
    OK(pthread_create(&thread, NULL, walk, NULL) || sem_wait(&is_walking));
    OK(!dlsym(RTLD_DEFAULT, "puts"));
    OK(sem_post(&is_found) || pthread_join(thread, NULL));
}
