/* A library for the loader cases. It is linked with -z initfirst, to compete with kerf for first place. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static __thread char thread_data[3000];
char *plugin_greeting;

char *plugin_thread_data(void) {
    return thread_data;
}

void *plugin_malloc(size_t size) {
    return malloc(size);
}

void *plugin_realloc(void *block, size_t size) {
    return realloc(block, size);
}

void plugin_free(void *block) {
    free(block);
}

static void *make_greeting(void *unused __attribute__((unused))) {
    free(calloc(1, 1 << 20));
    return strdup("hello");
}

/* Under dlopen this holds the loader's lock while it waits for a new thread's first allocation. */
__attribute__((constructor)) static void load(void) {
    pthread_t thread;
    void *greeting;
    if (pthread_create(&thread, NULL, make_greeting, NULL) == 0 && pthread_join(thread, &greeting) == 0)
        plugin_greeting = greeting;
}

__attribute__((destructor)) static void unload(void) {
    free(realloc(plugin_greeting, 50000));
}
