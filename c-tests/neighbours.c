/* Other libraries that have a part in allocation: C++ plugins and glibc's debugging. */
#include "test.h"

#include <dlfcn.h>

static void *load_cxx_plugin(const char *name) {
    if (access(built(name), F_OK) != 0)
        skip("there is no C++ compiler for this C library");
    return load_library(built(name), RTLD_NOW | RTLD_LOCAL);
}

CASE(new_fails_in_a_plugin, .ways = WITH_LOADER) {
    int (*plugin_new)(size_t) = dlsym(load_cxx_plugin("c-tests/cxx_plugin.so"), "plugin_new");
    COMPARE(plugin_new(100), ==, -1);
    COMPARE(plugin_new((size_t)1 << 58), ==, 1);
}

CASE(a_plugin_brings_its_own_new_and_is_closed, .ways = WITH_LOADER) {
    void *counting = load_cxx_plugin("c-tests/counting_new.so");
    CHECK(((bool (*)(size_t))dlsym(counting, "plugin_new"))(100));
    COMPARE(*(size_t *)dlsym(counting, "counted_calls"), ==, 2);
    CHECK(dlclose(counting) == 0);
    int (*plugin_new)(size_t) = dlsym(load_cxx_plugin("c-tests/cxx_plugin.so"), "plugin_new");
    COMPARE(plugin_new(100), ==, -1);
}

WEAK int mcheck(void (*)(int)), mprobe(void *);
WEAK void mcheck_check_all(void);
enum { MCHECK_DISABLED = -1, MCHECK_OK };

static void probe_blocks(void) {
    COMPARE(mprobe(malloc(10)), ==, MCHECK_DISABLED);
    COMPARE(mcheck(NULL), ==, 0);
    FOR_EACH(size, TIER_SIZES)
        COMPARE(mprobe(malloc(*size)), ==, MCHECK_OK);
    mcheck_check_all();
}

CASE(mcheck_and_mprobe, .ways = ON_KERF) {
    probe_blocks();
}

static void need_the_debugging_library(void) {
    if (!dlopen("libc_malloc_debug.so.0", RTLD_LAZY))
        skip("only glibc 2.34 and later has libc_malloc_debug.so");
}

CASE(glibcs_debugging_library_is_hidden, .ways = PRELOADED | ARCHIVE, .preloads = "libc_malloc_debug.so.0",
     .env = "MALLOC_CHECK_=3", .before_exec = need_the_debugging_library) {
    probe_blocks();
    use_heap();
}

static void probe_a_freed_block(void) {
    void *block = malloc(100);
    mcheck(NULL);
    free(OPAQUE(block));
    mprobe(block);
}

CASE(mprobe_stops_at_a_freed_block, .ways = ON_KERF) {
    check_matches(capture(probe_a_freed_block).output, "kerf: *after free*");
}
