/* Life with the dynamic loader: plugins, their thread-local data, and lookups that bypass a preload. */
#include "test.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/sendfile.h>

static void check_plugin_started(void *plugin) {
    char **greeting = dlsym(plugin, "plugin_greeting");
    CHECK(greeting && *greeting);
    check_matches(*greeting, "hello");
}

CASE(constructor_waits_for_an_allocating_thread, .ways = WITH_LOADER) {
    start_busy_threads(2);
    for (int round = 0; round < 20; round++) {
        void *plugin = load_library(built("c-tests/plugin.so"), RTLD_NOW);
        check_plugin_started(plugin);
        CHECK(dlclose(plugin) == 0);
    }
}

CASE(another_library_starts_first, .ways = WITH_LOADER, .env = "MALLOC_PERTURB_=1", .preloads = "c-tests/plugin.so") {
    check_plugin_started(RTLD_DEFAULT);
    CHECK(all_bytes_are(malloc(3000), 3000, ~1));
    start_busy_threads(1);
    run_in_child(use_heap);
}

static void trade_blocks(void *library, const char *malloc_name, const char *realloc_name, const char *free_name) {
    void *(*their_malloc)(size_t) = dlsym(library, malloc_name);
    void *(*their_realloc)(void *, size_t) = dlsym(library, realloc_name);
    void (*their_free)(void *) = dlsym(library, free_name);
    FOR_EACH(size, TIER_SIZES) {
        void *theirs = memset(their_malloc(*size), 4, 24);
        COMPARE(malloc_usable_size(theirs), >=, *size);
        void *traded = their_realloc(realloc(theirs, 2 * *size), *size);
        CHECK(all_bytes_are(traded, 24, 4));
        free(traded);
        their_free(malloc(*size));
    }
}

CASE(deepbind_plugin_shares_the_heap, .ways = WITH_LOADER, .not_musl = "musl has no RTLD_DEEPBIND") {
    void *plugin = load_library(built("c-tests/plugin.so"), RTLD_LAZY | RTLD_DEEPBIND);
    trade_blocks(plugin, "plugin_malloc", "plugin_realloc", "plugin_free");
}

/* What Python's ctypes.CDLL("libc.so.6").free does. */
CASE(lookups_in_libc_share_the_heap, .ways = WITH_LOADER) {
    void *libc = load_library(LIBC_SO, RTLD_NOW);
    trade_blocks(libc, "malloc", "realloc", "free");
    if (BUILT_FOR_GLIBC(17))
        trade_blocks(libc, "__libc_malloc", "__libc_realloc", "__libc_free");
    free(((__typeof__(&calloc))dlsym(libc, "calloc"))(10, 10));
    free(((__typeof__(&memalign))dlsym(libc, "memalign"))(64, 10));
    free(((__typeof__(&aligned_alloc))dlsym(libc, "aligned_alloc"))(64, 64));
    COMPARE(((__typeof__(&malloc_usable_size))dlsym(libc, "malloc_usable_size"))(malloc(5000)), ==, 5000);
    CHECK(malloc(50 * MIB));
    if (BUILT_FOR_GLIBC(17))
        COMPARE(((__typeof__(&mallinfo))dlsym(libc, "mallinfo"))().hblkhd, >=, 50 * MIB);
    if (BUILT_FOR_GLIBC(33))
        COMPARE(((__typeof__(&mallinfo2))dlsym(libc, "mallinfo2"))().hblkhd, >=, 50 * MIB);
}

CASE(plugin_in_its_own_namespace, .ways = WITH_LOADER, .not_musl = "musl has no dlmopen") {
    void *library = dlmopen(LM_ID_NEWLM, LIBC_SO, RTLD_NOW);
    CHECK(library);
    void *(*their_malloc)(size_t) = dlsym(library, "malloc");
    void (*their_free)(void *) = dlsym(library, "free");
    FOR_EACH(size, TIER_SIZES) {
        void *theirs = their_malloc(*size);
        use_heap();
        their_free(theirs);
    }
    CHECK(dlclose(library) == 0);
}

enum { COPIES = 40, READERS = 3, ROUNDS = 3 };
static char *(*thread_data_of[COPIES])(void);
static pthread_barrier_t barrier;

static void *use_thread_data(void *unused) {
    for (int round = 0; round < ROUNDS; round++) {
        pthread_barrier_wait(&barrier);
        for (int copy = 0; copy < COPIES; copy++) {
            CHECK(all_bytes_are(thread_data_of[copy](), 3000, 0));
            memset(thread_data_of[copy](), copy + 1, 3000);
        }
        use_heap();
        for (int copy = 0; copy < COPIES; copy++)
            CHECK(all_bytes_are(thread_data_of[copy](), 3000, copy + 1));
        pthread_barrier_wait(&barrier);
    }
    return unused;
}

/* The loader grows and frees each thread's table of modules with malloc, from inside __tls_get_addr. */
CASE(many_plugins_with_thread_local_data, .ways = WITH_LOADER, .not_musl = "musl never unloads a plugin") {
    char paths[COPIES][32];
    void *plugins[COPIES];
    pthread_t readers[READERS];
    int original = open(built("c-tests/plugin.so"), O_RDONLY);
    FOR_EACH(path, paths) {
        int copy = memfd_create("plugin", 0);
        CHECK(sendfile(copy, original, &(off_t){0}, MIB) > 0);
        snprintf(*path, sizeof *path, "/proc/self/fd/%d", copy);
    }
    pthread_barrier_init(&barrier, NULL, READERS + 1);
    FOR_EACH(reader, readers)
        *reader = start_thread(use_thread_data, NULL);
    for (int round = 0; round < ROUNDS; round++) {
        for (int copy = 0; copy < COPIES; copy++) {
            plugins[copy] = load_library(paths[copy], RTLD_NOW);
            thread_data_of[copy] = dlsym(plugins[copy], "plugin_thread_data");
        }
        pthread_barrier_wait(&barrier);
        pthread_barrier_wait(&barrier);
        FOR_EACH(plugin, plugins)
            dlclose(*plugin);
    }
    FOR_EACH(reader, readers)
        join_thread(*reader);
}

static void *use_kerf_until_closed(void *kerf) {
    void *(*its_malloc)(size_t) = dlsym(kerf, "kerf_malloc");
    FOR_EACH(size, TIER_SIZES)
        CHECK(its_malloc(*size));
    CHECK(dlclose(kerf) == 0);
    return NULL;
}

CASE(closing_kerf_leaves_no_dangling_handler, .ways = PRELOADED, .beside_glibc = true, .not_musl = MUSL_DLOPEN) {
    void *glibcs_block = malloc(100);
    for (int round = 0; round < 3; round++) {
        join_thread(start_thread(use_kerf_until_closed, load_library(built("libkerf.so"), RTLD_NOW | RTLD_LOCAL)));
        run_in_child(use_heap);
    }
    /* Loaded this way kerf is not the process's malloc, and must leave libc's alone. */
    ((__typeof__(&free))dlsym(load_library(LIBC_SO, RTLD_NOW), "free"))(glibcs_block);
}

#ifdef __aarch64__
static void call_past_a_landing_pad(void) {
    ((int (*)(void))((char *)dlsym(RTLD_DEFAULT, "getpid") + 4))();
}

/* kerf makes libc's first segment writable for a moment, and here that holds its code. */
CASE(libc_keeps_its_branch_protection, .ways = PRELOADED | SHARED | ARCHIVE, .same_as_glibc = true) {
    bool is_protected = WTERMSIG(capture(call_past_a_landing_pad).status) == SIGILL;
    if (!is_protected && !kerf_version)
        skip("this processor or this build of the C library has no branch protection");
    say("protected: %d", is_protected);
}
#endif
