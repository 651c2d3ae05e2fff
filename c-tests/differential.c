/* The same calls on kerf and on the machine's glibc must give the same answers. */
#include "test.h"

#include <dlfcn.h>

/* glibc's bits for "the previous chunk is in use" and "not the main arena" depend on its layout. */
static size_t masked_header(const void *block) {
    return header_word(block) & ~(size_t)5;
}

static void *describe(const char *call, size_t size, void *block) {
    say("%s %zu: header %zu, usable %zu", call, size, masked_header(block), malloc_usable_size(block));
    return block;
}

/* Nothing is freed, so glibc has no odd remainders to hand out. */
static void describe_heap_sizes(void) {
    for (size_t size = 0; size <= 131048; size += size < 1100 ? 1 : size / 50)
        describe("malloc", size, malloc(size));
}

CASE(heap_sizes, .ways = ON_KERF, .same_as_glibc = true) {
    describe_heap_sizes();
    run_in_thread(describe_heap_sizes);
}

CASE(mapped_sizes, .ways = ON_KERF, .same_as_glibc = true) {
    for (size_t near = 512 * KIB; near <= 64 * MIB; near *= 2)
        for (size_t size = near - 42; size <= near + 9; size += 3)
            describe("calloc", size, calloc(size, 1));
}

CASE(moving_threshold, .ways = ON_KERF, .same_as_glibc = true) {
    static const size_t sizes[] = {400000, MIB, 33550313, 40 * MIB, 5 * MIB, 33550312};
    FOR_EACH(size, sizes) {
        free(describe("first", *size, malloc(*size)));
        describe("second", *size, malloc(*size));
    }
}

CASE(realloc_of_a_mapped_block, .ways = ON_KERF, .same_as_glibc = true) {
    static const size_t sizes[] = {MIB, MIB + 5000, 3 * MIB, 50 * MIB, 2 * MIB, 200000, 5000, 10, 600000};
    void *block = NULL;
    FOR_EACH(size, sizes)
        block = describe("realloc", *size, realloc(block, *size));
    size_t usable = malloc_usable_size(block);
    describe("realloc", usable, realloc(block, usable));
}

#define REPORT(call)                                                                  \
    do {                                                                              \
        errno = 0;                                                                    \
        void *block = call;                                                           \
        say(#call " with %zu, %zu: %s", a, n, block ? "a block" : strerror(errno));   \
        free(block);                                                                  \
    } while (0)

CASE(refusals, .ways = ON_KERF, .same_as_glibc = true) {
    static const size_t numbers[] = {0, 1, 3, 4, 8, 16, 24, 48, 64, 4095, 4096, (size_t)1 << 56, PTRDIFF_MAX,
                                     (size_t)1 << 63, ((size_t)1 << 63) + 1, SIZE_MAX - 4096, SIZE_MAX};
    FOR_EACH(first, numbers)
        FOR_EACH(second, numbers) {
            size_t a = *first, n = *second;
            /* Some releases of glibc let this sum wrap in memalign, and corrupt their heap. */
            if (a >= PTRDIFF_MAX && n == PTRDIFF_MAX)
                continue;
            /* Before 2.19 it never finishes rounding such an alignment up. */
            if (a > (size_t)1 << 63 && !glibc_at_least(19))
                continue;
            REPORT(malloc(n));
            REPORT(calloc(a, n));
            if (glibc_at_least(26))
                REPORT(reallocarray(NULL, a, n));
            REPORT(memalign(a, n));
            REPORT(aligned_alloc(a, n));
            REPORT(valloc(n));
            REPORT(pvalloc(n));
            void *output = NULL;
            errno = 0;
            int result = posix_memalign(&output, a, n);
            say("posix_memalign with %zu, %zu: %d, errno %d", a, n, result, result ? errno : 0);
            free(output);
        }
}

CASE(mallopt_answers, .ways = ON_KERF, .same_as_glibc = true) {
    static const int values[] = {0, 1, 160, 161, 1 << 20, -1};
    for (int parameter = -10; parameter <= 5; parameter++)
        FOR_EACH(value, values)
            say("mallopt(%d, %d): %d", parameter, *value, mallopt(parameter, *value));
}

#define TWIN(library, name) ((__typeof__(&name))dlsym(library, #name))

CASE(twins_beside_glibc, .ways = PRELOADED, .beside_glibc = true, .not_musl = MUSL_DLOPEN) {
    CHECK(kerf_version == NULL);
    void *kerf = dlopen(built("libkerf.so"), RTLD_NOW | RTLD_LOCAL);
    CHECK(kerf);
    check_matches(TWIN(kerf, kerf_version)(), "+([0-9]).+([0-9]).+([0-9])*");
    /* Takes the odd remainders that dlopen has left in glibc's bins. */
    pile_up(256 * KIB, 24, 24);
    for (size_t size = 0; size < 8 * MIB; size += size < 100000 ? 1 + size / 20 : 300000) {
        context("a request for %zu", size);
        size_t live = TWIN(kerf, kerf_stats)().live;
        void *theirs = malloc(size);
        COMPARE(TWIN(kerf, kerf_stats)().live, ==, live);
        void *ours = size % 2 ? TWIN(kerf, kerf_malloc)(size) : TWIN(kerf, kerf_calloc)(size, 1);
        COMPARE(masked_header(ours), ==, masked_header(theirs));
        COMPARE(TWIN(kerf, kerf_malloc_usable_size)(ours), ==, malloc_usable_size(theirs));
    }
    char *text = TWIN(kerf, kerf_realloc)(strcpy(TWIN(kerf, kerf_malloc)(5), "kerf"), 50000);
    check_matches(text, "kerf");
    TWIN(kerf, kerf_free)(text);
}
