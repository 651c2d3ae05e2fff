/* Pools: objects that never overlap, memory that all comes back, and each misuse named. */
#include "toolbox.h"

#include <sys/resource.h>

static struct object {
    char *at;
    size_t size;
} objects[20000];

static void check_objects(void) {
    FOR_EACH(object, objects)
        CHECK(!object->at || all_bytes_are(object->at, object->size, (unsigned char)(object - objects)));
}

static void keep(struct object *object, char *at, size_t size, size_t alignment) {
    CHECK(at && (uintptr_t)at % alignment == 0);
    *object = (struct object){memset(at, object - objects, size), size};
}

KERF_CASE(objects_of_any_size_and_alignment_keep_their_bytes) {
    uint64_t seed = 1;
    size_t before = kerf_stats().live;
    struct kerf_pool *pool = kerf_pool_create();
    for (int round = 0; round < 3; round++) {
        FOR_EACH(object, objects) {
            bool rare = random_below(&seed, 200) == 0;
            size_t size = random_size(&seed, rare ? 19 : 8), alignment = (size_t)1 << random_below(&seed, rare ? 19 : 8);
            switch (random_below(&seed, 4)) {
            case 0: keep(object, kerf_pool_alloc(pool, size), size, 16); break;
            case 1: keep(object, (kerf_pool_alloc)(pool, size), size, 16); break;
            case 2: keep(object, kerf_pool_alloc_aligned(pool, size, alignment), size, alignment); break;
            default: keep(object, (kerf_pool_alloc_aligned)(pool, size, alignment), size, alignment);
            }
        }
        check_objects();
        kerf_pool_reset(pool);
        COMPARE(kerf_stats().live - before, <, 100 * KIB);
    }
    kerf_pool_destroy(pool);
    COMPARE(kerf_stats().live, ==, before);
}

KERF_CASE(objects_are_packed_and_empty_ones_are_distinct) {
    KERF_AUTO_POOL struct kerf_pool *pool = kerf_pool_create();
    char *first = kerf_pool_alloc(pool, 0), *second = kerf_pool_alloc(pool, 0);
    CHECK(first && second && first != second);
    size_t before = kerf_stats().live;
    for (size_t i = 0; i < MIB; i++)
        CHECK(kerf_pool_alloc_aligned(pool, 3, 1));
    COMPARE(kerf_stats().live - before, <, 3 * MIB + 128 * KIB);
}

KERF_CASE(a_fixed_pool_reuses_what_is_freed) {
    static const size_t shapes[][2] = {{1, 1}, {8, 8}, {24, 8}, {100, 64}, {5000, 16}, {10, 8192}, {70000, 4}};
    uint64_t seed = 2;
    FOR_EACH(shape, shapes) {
        size_t size = (*shape)[0], alignment = (*shape)[1], before = kerf_stats().live;
        size_t stride = (size + alignment - 1) & -alignment, count = stride > 1000 ? 100 : COUNT(objects);
        context("objects of %zu bytes", size);
        struct kerf_pool *pool = kerf_pool_create_fixed(size, alignment);
        for (int round = 0; round < 2; round++) {
            memset(objects, 0, sizeof objects);
            for (size_t step = 0; step < 6 * count; step++) {
                struct object *object = &objects[random_below(&seed, count)];
                kerf_pool_free(pool, object->at);
                keep(object, kerf_pool_alloc(pool, size), size, alignment);
            }
            check_objects();
            COMPARE(kerf_stats().live - before, <, count * stride * 5 / 4 + 128 * KIB);
            kerf_pool_reset(pool);
        }
        kerf_pool_destroy(pool);
        COMPARE(kerf_stats().live, ==, before);
    }
}

KERF_CASE(impossible_requests_are_refused_and_change_nothing) {
    KERF_AUTO_POOL struct kerf_pool *pool = kerf_pool_create(), *fixed = kerf_pool_create_fixed(24, 8);
    char *first = kerf_pool_alloc(pool, 16);
    static const size_t sizes[] = {SIZE_MAX, SIZE_MAX - 15, SIZE_MAX / 2, (size_t)1 << 55};
    FOR_EACH(size, sizes) {
        CHECK_REFUSED(kerf_pool_alloc(pool, *size), ENOMEM);
        CHECK_REFUSED(kerf_pool_alloc_aligned(pool, *size, 4096), ENOMEM);
    }
    CHECK_REFUSED(kerf_pool_alloc_aligned(pool, 1, (size_t)1 << 63), ENOMEM);
    CHECK_REFUSED(kerf_pool_alloc_aligned(pool, 8, 0), EINVAL);
    CHECK_REFUSED(kerf_pool_alloc_aligned(pool, 8, 12), EINVAL);
    CHECK(kerf_pool_alloc(pool, 16) == first - 16);
    CHECK_REFUSED(kerf_pool_alloc(fixed, 25), EINVAL);
    CHECK_REFUSED(kerf_pool_alloc_aligned(fixed, 24, 16), EINVAL);
    CHECK_REFUSED(kerf_pool_create_fixed(8, 3), EINVAL);
    CHECK_REFUSED(kerf_pool_create_fixed(SIZE_MAX, 8), ENOMEM);
    kerf_pool_destroy(NULL);
}

KERF_CASE(an_exhausted_pool_works_again_after_a_reset, .not_emulated = QEMU_MEMORY) {
    struct kerf_pool *pools[] = {kerf_pool_create(), kerf_pool_create_fixed(4000, 16)};
    rlim_t limit = proc_number("/proc/self/status", "VmSize:") * KIB + 64 * MIB;
    CHECK(setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}) == 0);
    for (int round = 0; round < 4; round++) {
        size_t bytes = 0;
        while (kerf_pool_alloc(pools[round % 2], 4000))
            bytes += 4000;
        CHECK_REFUSED(kerf_pool_alloc(pools[round % 2], 4000), ENOMEM);
        COMPARE(bytes, >, 32 * MIB);
        kerf_pool_reset(pools[round % 2]);
    }
}

KERF_CASE(misuse_is_named) {
    struct kerf_pool *pool = kerf_pool_create(), *fixed = kerf_pool_create_fixed(24, 8);
    struct kerf_pool *other = kerf_pool_create_fixed(24, 8);
    char *object = kerf_pool_alloc(fixed, 24), *freed = kerf_pool_alloc(fixed, 24);
    kerf_pool_free(fixed, freed);
    CHECK_STOPS(kerf_pool_free(fixed, freed), "kerf_pool_free", "double free of an object");
    CHECK_STOPS(kerf_pool_free(fixed, object + 8), "kerf_pool_free", "invalid pointer: not the start of an object");
    CHECK_STOPS(kerf_pool_free(pool, kerf_pool_alloc(pool, 8)), "kerf_pool_free", "only a fixed-size pool *");
    void *strangers[] = {kerf_pool_alloc(other, 24), calloc(1, 200), object - 24, &object, (void *)16, (void *)-16};
    FOR_EACH(stranger, strangers) {
        CHECK_STOPS(kerf_pool_free(fixed, *stranger), "kerf_pool_free", "invalid pointer: not from this pool");
        CHECK_STOPS(kerf_pool_reset(*stranger), "kerf_pool_reset", "invalid pointer: not a pool*");
    }
    kerf_pool_reset(fixed);
    CHECK_STOPS(kerf_pool_free(fixed, object), "kerf_pool_free", "invalid pointer: not from this pool");
    CHECK(kerf_pool_alloc(pool, 8));
    kerf_pool_destroy(pool);
    CHECK_STOPS(kerf_pool_destroy(pool), "kerf_pool_destroy", "*has been destroyed");
    CHECK_STOPS(kerf_pool_alloc(pool, 8), "kerf_pool_alloc", "*has been destroyed");
}
