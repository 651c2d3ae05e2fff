/* glibc's settings, each by mallopt, by its MALLOC_ variable and by GLIBC_TUNABLES. */
#include "test.h"

#define BY_EVERY_ROUTE(check, applies, parameter, variable, tunable, value)                                 \
    CASE(check##_by_mallopt, .ways = applies) { COMPARE(mallopt(parameter, value), ==, 1); check(); }       \
    CASE(check##_by_variable, .ways = applies, .env = variable "=" #value) { check(); }                     \
    CASE(check##_by_tunable, .ways = applies, .env = "GLIBC_TUNABLES=glibc.malloc." tunable "=" #value) { check(); }

static void threshold_is_frozen(void) {
    free(malloc(4 * MIB));
    CHECK(is_mapped(malloc(3 * MIB)));
}

static void high_threshold(void) {
    CHECK(is_mapped(malloc(2 * MIB)));
    CHECK(!is_mapped(filled(2 * MIB - 4096, 1)));
    threshold_is_frozen();
}
BY_EVERY_ROUTE(high_threshold, 0, M_MMAP_THRESHOLD, "MALLOC_MMAP_THRESHOLD_", "mmap_threshold", 2097152)

static void low_threshold(void) {
    for (int round = 0; round < 100; round++) {
        void *above = filled(5000, 1), *below = filled(4000, 1);
        CHECK(is_mapped(above) && !is_mapped(below));
        free(above);
        free(below);
    }
    use_heap();
}
BY_EVERY_ROUTE(low_threshold, ON_KERF, M_MMAP_THRESHOLD, "MALLOC_MMAP_THRESHOLD_", "mmap_threshold", 4096)

static void two_mapped_blocks(void) {
    void *first = malloc(MIB), *second = malloc(MIB), *third = filled(MIB, 1);
    CHECK(is_mapped(first) && is_mapped(second) && !is_mapped(third));
    free(first);
    CHECK(is_mapped(malloc(MIB)));
}
BY_EVERY_ROUTE(two_mapped_blocks, 0, M_MMAP_MAX, "MALLOC_MMAP_MAX_", "mmap_max", 2)

static void top_pad(void) {
    free_pile(pile_up(40 * MIB, 2000, 30000));
    long kept = settled_growth(10 * MIB);
    COMPARE(kept, >, 10 * MIB);
    COMPARE(kept, <, 18 * MIB);
    free(malloc(20 * MIB));
    CHECK(is_mapped(malloc(16 * MIB)));
}
BY_EVERY_ROUTE(top_pad, 0, M_TOP_PAD, "MALLOC_TOP_PAD_", "top_pad", 12582912)

static void no_trimming(void) {
    threshold_is_frozen();
    free_pile(pile_up(32 * MIB, 100, 30000));
    COMPARE(settled_growth(30 * MIB), >, 30 * MIB);
    malloc_trim(0);
    COMPARE(resident_growth(), <, 4 * MIB);
}
BY_EVERY_ROUTE(no_trimming, 0, M_TRIM_THRESHOLD, "MALLOC_TRIM_THRESHOLD_", "trim_threshold", 1073741824)

static void perturb(void) {
    FOR_EACH(size, TIER_SIZES) {
        context("a block of %zu bytes", *size);
        CHECK(all_bytes_are(malloc(*size), *size, ~165));
        CHECK(all_bytes_are(memalign(64, *size), *size, ~165));
        CHECK(all_bytes_are(calloc(1, *size), *size, 0));
    }
    for (size_t size = 2000; size < 100000; size *= 5) {
        char *block = filled(size, 1);
        filled(size, 1);
        free(OPAQUE(block));
        /* The ends of a free block may hold the allocator's links and tags. */
        CHECK(all_bytes_are(block + 64, size - 128, 165));
    }
    use_heap();
}
BY_EVERY_ROUTE(perturb, 0, M_PERTURB, "MALLOC_PERTURB_", "perturb", 165)

static void two_arenas(void) {
    char *report;
    size_t length;
    for (int thread = 0; thread < 12; thread++)
        run_then_sleep(use_heap);
    FILE *stream = open_memstream(&report, &length);
    CHECK(malloc_info(0, stream) == 0 && fclose(stream) == 0);
    CHECK(strstr(report, "<heap nr=\"1\">") && !strstr(report, "<heap nr=\"2\">"));
}
BY_EVERY_ROUTE(two_arenas, 0, M_ARENA_MAX, "MALLOC_ARENA_MAX", "arena_max", 2)

CASE(one_arena_under_contention, .env = "MALLOC_ARENA_MAX=1") {
    start_busy_threads(3);
    for (int round = 0; round < 20; round++)
        run_in_threads(4, use_heap);
}

/* Real-time programs fault their heap in once, and count on never faulting again. */
CASE(real_time_recipe) {
    CHECK(mallopt(M_MMAP_MAX, 0) && mallopt(M_TRIM_THRESHOLD, -1));
    void *reserve = filled(48 * MIB, 1);
    CHECK(!is_mapped(reserve));
    free(reserve);
    COMPARE(settled_growth(46 * MIB), >, 46 * MIB);
    pile_up(16 * MIB, 100, 30000);
    pile_up(16 * MIB, MIB, 2 * MIB);
    COMPARE(resident_growth(), <, 54 * MIB);
}

CASE(zero_threshold_maps_everything) {
    CHECK(mallopt(M_MMAP_THRESHOLD, 0));
    free_pile(pile_up(MIB, 16, 3000));
    use_heap();
}

CASE(blocks_outlive_a_change_of_settings) {
    struct pile *before = pile_up(8 * MIB, 16, 20000), *large = pile_up(8 * MIB, 100000, MIB);
    CHECK(mallopt(M_PERTURB, 1) && mallopt(M_MMAP_THRESHOLD, 1024) && mallopt(M_ARENA_MAX, 1));
    struct pile *between = pile_up(MIB, 16, 20000);
    free_pile(before);
    CHECK(mallopt(M_PERTURB, 0) && mallopt(M_MMAP_THRESHOLD, 16 << 20));
    free_pile(between);
    free_pile(large);
    run_in_thread(use_heap);
}

CASE(tunables_among_others,
     .env = "GLIBC_TUNABLES=glibc.pthread.mutex_spin_count=5:glibc.malloc.unknown=1:glibc.malloc.tcache_count=0:"
            "glibc.malloc.mmap_threshold=0x200000:glibc.malloc.mxfast=0") {
    high_threshold();
}

CASE(tunable_beats_variable,
     .env = "MALLOC_MMAP_THRESHOLD_=16777216 GLIBC_TUNABLES=glibc.malloc.mmap_threshold=2097152") {
    high_threshold();
}

CASE(meaningless_settings_are_harmless,
     .env = "MALLOC_CHECK_=3 MALLOC_ARENA_TEST=1 MALLOC_ARENA_MAX=0 GLIBC_TUNABLES=::=:glibc.malloc.:glibc.malloc:"
            "glibc.malloc.tcache_max=64:glibc.malloc.tcache_unsorted_limit=1:glibc.malloc.hugetlb=1") {
    run_in_threads(3, use_heap);
}
