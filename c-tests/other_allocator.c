/* A second allocator that is loaded behind kerf. Its malloc family must use kerf's heap. */
#include "test.h"

#include <dlfcn.h>
#include <wchar.h>

#define BEHIND_KERF .ways = PRELOADED | ARCHIVE, .preloads = "c-tests/other_allocator.so"

WEAK void *mallocx(size_t, int), *rallocx(void *, size_t, int);
WEAK size_t xallocx(void *, size_t, size_t, int), sallocx(void *, int), nallocx(size_t, int), malloc_size(void *);
WEAK void dallocx(void *, int), sdallocx(void *, size_t, int);
enum { ALIGN_64 = 6, ALIGN_4096 = 12, ALIGN_1_MIB = 20, ZERO = 0x40, NO_CACHE = 0x100, ARENA_3 = 4 << 20 };

CASE(probes_for_jemalloc_find_nothing) {
    CHECK(!mallocx && !rallocx && !xallocx && !sallocx && !nallocx && !dallocx && !sdallocx && !malloc_size);
}

CASE(jemallocs_calls_share_the_heap, BEHIND_KERF) {
    FOR_EACH(size, TIER_SIZES) {
        sdallocx(malloc(*size), *size, 0);
        dallocx(strdup("text"), NO_CACHE);
        void *block = mallocx(*size, NO_CACHE | ARENA_3);
        COMPARE(nallocx(*size, 0), >=, *size);
        COMPARE(sallocx(block, 0), >=, nallocx(*size, 0));
        COMPARE(xallocx(block, 2 * *size, 0, 0), ==, sallocx(block, 0));
        COMPARE(malloc_usable_size(block), >=, sallocx(block, 0));
        COMPARE(malloc_size(block), ==, malloc_usable_size(block));
        free(block);
    }
    COMPARE(nallocx(SIZE_MAX - 5, 0), ==, 0);
    CHECK(!mallocx(SIZE_MAX - 5, 0) && !mallocx(1, 63));
}

CASE(jemallocs_flags_align_and_zero, BEHIND_KERF) {
    static const int alignments[] = {0, ALIGN_4096};
    FOR_EACH(log2, alignments)
        FOR_EACH(size, TIER_SIZES) {
            free(memset(mallocx(*size, *log2), 9, *size));
            free(memset(mallocx(2 * *size, *log2), 9, 2 * *size));
            char *block = mallocx(*size, *log2 | ZERO);
            size_t usable = sallocx(block, 0);
            CHECK((uintptr_t)block % (1 << *log2) == 0 && all_bytes_are(block, usable, 0));
            block = rallocx(memset(block, 5, usable), 2 * *size, *log2 | ZERO);
            CHECK((uintptr_t)block % (1 << *log2) == 0 && all_bytes_are(block, usable, 5));
            CHECK(all_bytes_are(block + usable, sallocx(block, 0) - usable, 0));
            CHECK(!rallocx(block, (size_t)1 << 60, *log2) && *block == 5);
            free(block);
        }
}

/* The calls above were bound before kerf started, and these are bound after. nallocx is an IFUNC. */
CASE(later_lookups_find_kerf, BEHIND_KERF) {
    free(((__typeof__(&mallocx))dlsym(RTLD_DEFAULT, "mallocx"))(100, 0));
    COMPARE(((__typeof__(&nallocx))dlsym(RTLD_DEFAULT, "nallocx"))(100, 0), ==, 104);
}

CASE(nallocx_equals_sallocx_at_any_threshold, BEHIND_KERF) {
    static const int alignments[] = {0, ALIGN_64, ALIGN_4096, ALIGN_1_MIB};
    /* Freeing raises the mmap threshold, so the second pass gets heap blocks for the same sizes. */
    for (int pass = 0; pass < 2; pass++)
        for (size_t size = 1; size < 48 * MIB; size += 1 + size / 7) {
            void *blocks[COUNT(alignments)];
            for (size_t index = 0; index < COUNT(alignments); index++) {
                int flags = alignments[index];
                size_t predicted_size = nallocx(size, flags);
                context("pass %d, size %zu, flags %d", pass, size, flags);
                blocks[index] = mallocx(size, flags);
                COMPARE(predicted_size, >=, size);
                COMPARE(sallocx(blocks[index], 0), ==, predicted_size);
                COMPARE(nallocx(predicted_size, flags), ==, predicted_size);
            }
            FOR_EACH(block, blocks)
                dallocx(*block, 0);
        }
}

CASE(nallocx_equals_sallocx_after_rallocx, BEHIND_KERF) {
    static const int alignments[] = {0, ALIGN_64, ALIGN_4096};
    FOR_EACH(flags, alignments)
        FOR_EACH(old_size, TIER_SIZES)
            FOR_EACH(new_size, TIER_SIZES) {
                context("%zu to %zu bytes, flags %d", *old_size, *new_size, *flags);
                char *block = rallocx(memset(mallocx(*old_size, *flags), 5, 24), *new_size, *flags);
                CHECK((uintptr_t)block % (1 << *flags) == 0 && all_bytes_are(block, 24, 5));
                COMPARE(sallocx(block, 0), ==, nallocx(*new_size, *flags));
                dallocx(block, 0);
            }
}

CASE(sallocx_covers_a_malloc_request, BEHIND_KERF) {
    for (size_t size = 40 * MIB - 64; size < 40 * MIB + 16; size++) {
        void *block = malloc(size);
        COMPARE(sallocx(block, 0), >=, size);
        free(block);
    }
}

CASE(rallocx_zeroes_from_sallocx_after_a_shrink, BEHIND_KERF) {
    char *block = rallocx(memset(mallocx(2 * MIB, 0), 5, 2 * MIB), MIB, 0);
    size_t old_size = sallocx(block, 0);
    block = rallocx(block, 3 * MIB, ZERO);
    CHECK(all_bytes_are(block, old_size, 5) && all_bytes_are(block + old_size, sallocx(block, 0) - old_size, 0));
}

CASE(rallocx_preserves_the_usable_size, BEHIND_KERF) {
    FOR_EACH(size, TIER_SIZES) {
        char *block = mallocx(*size, 0);
        size_t usable_size = malloc_usable_size(block);
        CHECK(all_bytes_are(rallocx(memset(block, 5, usable_size), 2 * *size, ZERO), usable_size, 5));
    }
}

CASE(zeroed_growth_is_not_resident, BEHIND_KERF, .not_emulated = QEMU_MEMORY) {
    CHECK(rallocx(mallocx(MIB, ZERO), 256 * MIB, ZERO));
    /* This raises the mmap threshold, so that the next block grows within the heap. */
    free(malloc(31 * MIB));
    CHECK(rallocx(mallocx(MIB, ZERO), 30 * MIB, ZERO));
    COMPARE(peak_growth(), <, 16 * MIB);
}

CASE(aligned_zeroed_block_is_not_resident, BEHIND_KERF, .not_emulated = QEMU_MEMORY) {
    CHECK(mallocx(256 * MIB, ZERO | ALIGN_64) && mallocx(256 * MIB, ZERO | ALIGN_4096));
    COMPARE(peak_growth(), <, 16 * MIB);
}

CASE(aligned_growth_rarely_moves_the_block, BEHIND_KERF) {
    const size_t step = 4 * KIB, final_size = 4 * MIB;
    size_t moved_bytes = 0;
    char *block = mallocx(step, ALIGN_64);
    for (size_t size = step; size < final_size; size += step) {
        char *resized = rallocx(block, size + step, ALIGN_64);
        CHECK(resized && (uintptr_t)resized % 64 == 0);
        moved_bytes += resized == block ? 0 : size;
        block = resized;
        memset(block + size, 1, step);
    }
    COMPARE(moved_bytes, <, 25 * final_size);
}

WEAK void *reallocf(void *, size_t), vfree(void *), __libc_cfree(void *), *_aligned_malloc(size_t, size_t);
WEAK int reallocarr(void *, size_t, size_t), __posix_memalign(void **, size_t, size_t);
WEAK size_t malloc_good_size(size_t), mi_good_size(size_t);
#define UNSATISFIABLE_SIZE ((size_t)1 << 60)

CASE(reallocf_frees_on_failure, BEHIND_KERF) {
    size_t initial_live_bytes = kerf_stats().live;
    void *block = reallocf(filled(100, 7), 40 * MIB);
    CHECK(all_bytes_are(block, 100, 7));
    CHECK_REFUSED(reallocf(block, UNSATISFIABLE_SIZE), ENOMEM);
    COMPARE(kerf_stats().live, <, initial_live_bytes + MIB);
    free(reallocf(malloc(100), 0));
}

CASE(reallocarr_updates_the_pointer_only_on_success, BEHIND_KERF) {
    void *block = filled(100, 7);
    errno = EDOM;
    COMPARE(reallocarr(&block, 1000, 50), ==, 0);
    COMPARE(reallocarr(&block, SIZE_MAX, 2), ==, EOVERFLOW);
    COMPARE(reallocarr(&block, UNSATISFIABLE_SIZE, 1), ==, ENOMEM);
    COMPARE(errno, ==, EDOM);
    CHECK(all_bytes_are(block, 100, 7) && malloc_usable_size(block) >= 50000);
    CHECK(reallocarr(&block, 0, 50) == 0 && block == NULL);
}

CASE(mimalloc_aliases_share_the_heap, BEHIND_KERF) {
    void *blocks[] = {_aligned_malloc(256, 1000), _aligned_malloc(1000, 256), NULL};
    COMPARE(__posix_memalign(&blocks[2], 256, 1000), ==, 0);
    FOR_EACH(block, blocks) {
        CHECK((uintptr_t)*block % 256 == 0 && malloc_usable_size(*block) >= 1000);
        vfree(*block);
    }
    __libc_cfree(wcsdup(L"text"));
    COMPARE(mi_good_size(100), ==, 200);
}

WEAK void *tc_malloc(size_t), *tc_malloc_skip_new_handler(size_t), *tc_calloc(size_t, size_t);
WEAK void *tc_realloc(void *, size_t), *tc_memalign(size_t, size_t), tc_free(void *), tc_free_sized(void *, size_t);
WEAK size_t tc_malloc_size(void *), tc_nallocx(size_t, int), MallocExtension_GetAllocatedSize(void *);

CASE(tcmalloc_aliases_share_the_heap, BEHIND_KERF) {
    size_t (*const *vtable)(void *, void *) = dlsym(RTLD_DEFAULT, "other_allocator_vtable");
    FOR_EACH(size, TIER_SIZES) {
        void *block = malloc(*size);
        size_t usable_size = malloc_usable_size(block);
        COMPARE(tc_malloc_size(block), ==, usable_size);
        COMPARE(MallocExtension_GetAllocatedSize(block), ==, usable_size);
        COMPARE(vtable[0](NULL, block), ==, usable_size);
        CHECK(*size <= tc_nallocx(*size, 0) && tc_nallocx(*size, 0) <= usable_size);
        CHECK(*size <= malloc_good_size(*size) && malloc_good_size(*size) <= usable_size);
        tc_free(tc_realloc(block, 2 * *size));
        tc_free_sized(tc_malloc(*size), *size);
        free(tc_malloc_skip_new_handler(*size));
        free(tc_calloc(1, *size));
        free(tc_memalign(64, *size));
    }
}

/* A look-up in the library's own scope is how the loader binds an RTLD_DEEPBIND plugin that links it. */
static void *find_in_other_allocator(const char *name) {
    return dlsym(load_library(built("c-tests/other_allocator.so"), RTLD_NOW), name);
}
#define OTHER(name) ((__typeof__(&name))find_in_other_allocator(#name))

CASE(lookups_in_the_allocator_share_the_heap, BEHIND_KERF) {
    free(OTHER(malloc)(100));
    free(OTHER(calloc)(10, 10));
    free(OTHER(aligned_alloc)(64, 64));
    free(OTHER(strdup)("text"));
    void *block = OTHER(realloc)(malloc(10), 100);
    COMPARE(OTHER(malloc_usable_size)(block), ==, 104);
    OTHER(free)(block);
}

WEAK void *_Znwm(size_t), _ZdlPv(void *), *tc_new(size_t), *tc_newarray_aligned_nothrow(size_t, size_t, const char *);
WEAK void tc_delete_sized(void *, size_t), tc_deletearray_aligned(void *, size_t);

/* With libkerf.a the operators are the C++ library's, and this program has none. */
CASE(operators_of_the_allocator_share_the_heap, .ways = PRELOADED, .preloads = "c-tests/other_allocator.so") {
    void *object = OTHER(_Znwm)(100), *array = tc_newarray_aligned_nothrow(1000, 256, "");
    COMPARE(malloc_usable_size(object), ==, 104);
    CHECK((uintptr_t)array % 256 == 0 && malloc_usable_size(array) >= 1000);
    tc_delete_sized(object, 100);
    tc_deletearray_aligned(array, 256);
    OTHER(_ZdlPv)(tc_new(100));
}
