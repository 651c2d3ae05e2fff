/* What each allocation call promises: alignment, zeros, kept contents, errno and refusals. */
#include "test.h"

#include <sys/sysinfo.h>

CASE(zero_bytes_is_a_distinct_block) {
    void *blocks[] = {malloc(0), malloc(0), calloc(0, 5), calloc(5, 0), realloc(NULL, 0), reallocarray(NULL, 0, 1),
                      memalign(128, 0), aligned_alloc(32, 0), valloc(0), pvalloc(0)};
    FOR_EACH(block, blocks) {
        CHECK(*block);
        COMPARE(malloc_usable_size(*block), >=, 24);
        for (void **earlier = blocks; earlier < block; earlier++)
            CHECK(*earlier != *block);
    }
    FOR_EACH(block, blocks)
        free(*block);
}

CASE(null_is_accepted) {
    errno = EDOM;
    free(NULL);
    COMPARE(malloc_usable_size(NULL), ==, 0);
    COMPARE(errno, ==, EDOM);
}

CASE(realloc_to_zero_frees, .not_musl = "musl's realloc returns a block") {
    for (int round = 0; round < 2000; round++) {
        void *block = filled(30000, 1);
        errno = EDOM;
        CHECK(realloc(block, 0) == NULL);
        COMPARE(errno, ==, EDOM);
    }
    COMPARE(resident_growth(), <, 8 * MIB);
}

CASE(sizes_that_wrap_are_refused) {
    static const size_t edges[] = {SIZE_MAX, PTRDIFF_MAX, (size_t)1 << 62, (size_t)1 << 57};
    FOR_EACH(edge, edges)
        for (size_t below = 0; below < 16 * MIB; below += 1 + below / 8) {
            size_t size = *edge - below;
            context("size %#zx", size);
            CHECK_REFUSED(malloc(size), ENOMEM);
            CHECK_REFUSED(calloc(size, 1024), ENOMEM);
            CHECK_REFUSED(reallocarray(NULL, 1024, size), ENOMEM);
            CHECK_REFUSED(memalign(4 * MIB, size), ENOMEM);
            CHECK_REFUSED(memalign((size_t)1 << 63, size), ENOMEM);
            CHECK_REFUSED(pvalloc(size), ENOMEM);
        }
    use_heap();
}

/* MAP_NORESERVE would trade this NULL for a visit from the out-of-memory killer. */
CASE(more_than_the_machine_has_is_refused, .not_emulated = "qemu maps guest memory with MAP_NORESERVE") {
    struct sysinfo machine;
    if (proc_number("/proc/sys/vm/overcommit_memory", "") == 1)
        skip("this kernel is set to grant every request");
    sysinfo(&machine);
    size_t too_much = 4 * (machine.totalram + machine.totalswap) * machine.mem_unit;
    CHECK_REFUSED(malloc(too_much), ENOMEM);
    CHECK_REFUSED(calloc(too_much, 1), ENOMEM);
    CHECK_REFUSED(realloc(malloc(50 * MIB), too_much), ENOMEM);
}

CASE(blocks_above_4_gibibytes) {
    size_t size = 5120 * MIB;
    char *block = calloc(size, 1);
    if (!block && (size_t)proc_number("/proc/meminfo", "MemTotal:") * KIB < 2 * size)
        skip("the machine is too small");
    CHECK(block && block[size - 1] == 0);
    block[size - 1] = 7;
    COMPARE(malloc_usable_size(block), >=, size);
    block = realloc(block, size + 100 * MIB);
    CHECK(block && block[size - 1] == 7);
    free(block);
}

CASE(failed_realloc_keeps_the_block) {
    static const size_t impossible[] = {SIZE_MAX, SIZE_MAX - 5000, PTRDIFF_MAX, (size_t)1 << 57};
    FOR_EACH(size, TIER_SIZES) {
        void *block = filled(*size, 9);
        size_t header = header_word(block);
        context("a block of %zu bytes", *size);
        FOR_EACH(target, impossible) {
            CHECK_REFUSED(realloc(OPAQUE(block), *target), ENOMEM);
            CHECK_REFUSED(reallocarray(OPAQUE(block), *target, 4096), ENOMEM);
        }
        void *other = malloc(*size);
        CHECK(other != block && header_word(block) == header && all_bytes_are(block, *size, 9));
        free(other);
        free(block);
    }
}

CASE(realloc_keeps_contents_between_all_tiers) {
    FOR_EACH(from, TIER_SIZES)
        FOR_EACH(to, TIER_SIZES) {
            size_t old_size = *from < 6 * MIB ? *from : 6 * MIB, byte = 1 + (to - TIER_SIZES);
            context("%zu bytes to %zu", old_size, *to);
            char *block = realloc(filled(old_size, byte), *to);
            CHECK(block && all_bytes_are(block, old_size < *to ? old_size : *to, byte));
            COMPARE(malloc_usable_size(block), >=, *to);
            block[*to - 1] = 1;
            free(block);
        }
}

CASE(growing_in_small_steps_copies_little) {
    char *buffer = NULL;
    size_t copied = 0, size = 0;
    for (size_t step = 8; size < 24 * MIB; size += step, step = 8 + size / 2000) {
        uintptr_t old_address = (uintptr_t)buffer;
        buffer = realloc(buffer, size + step);
        CHECK(buffer);
        memset(buffer + size, 3, step);
        /* A mapped block can change its address without a copy. */
        if ((uintptr_t)buffer != old_address && !is_mapped(buffer))
            copied += size;
    }
    CHECK(all_bytes_are(buffer, size, 3));
    COMPARE(copied, <, 4 * size);
    COMPARE(resident_growth(), <, 2 * size);
}

CASE(realloc_shrinks_in_place) {
    static const size_t sizes[] = {20000, 100000, 1500000, 40 * MIB};
    FOR_EACH(size, sizes) {
        void *block = malloc(*size);
        context("a block of %zu bytes", *size);
        CHECK(realloc(OPAQUE(block), *size / 4 * 3) == block);
    }
}

static void *dirty_blocks[150];

static void dirty_and_calloc(void) {
    static uint64_t seed;
    for (int step = 1; step <= 2000; step++) {
        void **slot = &dirty_blocks[random_below(&seed, COUNT(dirty_blocks))];
        size_t size = random_size(&seed, step % 50 ? 19 : 23);
        free(*slot);
        *slot = calloc(1, size);
        if (!*slot || !all_bytes_are(*slot, size, 0))
            fail("calloc(1, %zu) is not all zeros", size);
        if (step % 4 == 0)
            *slot = realloc(*slot, size = random_size(&seed, 19));
        memset(*slot, 0xee, malloc_usable_size(*slot));
        if (step % 4 == 1)
            *slot = realloc(*slot, size / 2 + 1);
        if (step % 700 == 0)
            malloc_trim(0);
    }
}

CASE(calloc_zeroes_used_memory) {
    dirty_and_calloc();
    run_in_thread(dirty_and_calloc);
    dirty_and_calloc();
}

CASE(every_alignment_is_honoured) {
    for (size_t alignment = 8; alignment <= 1024 * MIB; alignment *= 2)
        for (size_t size = 1; size < 4 * MIB; size = size * 7 + 1) {
            char *blocks[3] = {memalign(alignment, size), aligned_alloc(alignment, size)};
            context("alignment %zu and size %zu", alignment, size);
            COMPARE(posix_memalign((void **)&blocks[2], alignment, size), ==, 0);
            FOR_EACH(block, blocks) {
                CHECK(*block && (uintptr_t)*block % alignment == 0);
                COMPARE(malloc_usable_size(*block), >=, size);
                (*block)[0] = (*block)[size - 1] = 5;
            }
            blocks[0] = realloc(blocks[0], 3 * size);
            FOR_EACH(block, blocks) {
                CHECK((*block)[0] == 5 && (*block)[size - 1] == 5);
                free(*block);
            }
        }
}

CASE(odd_alignments) {
    for (size_t rounded = 4; rounded <= MIB; rounded *= 2) {
        size_t odd = rounded / 4 * 3;
        void *untouched = &odd, *block = memalign(odd, 50);
        context("alignment %zu", odd);
        CHECK(block && (uintptr_t)block % rounded == 0);
        COMPARE(posix_memalign(&untouched, odd, 50), ==, EINVAL);
        COMPARE(posix_memalign(&untouched, 64, OPAQUE(SIZE_MAX / 4)), ==, ENOMEM);
        CHECK(untouched == &odd);
    }
}

CASE(page_calls, .ways = ON_KERF) {
    for (size_t size = 0; size < 100000; size = size * 2 + 1) {
        void *plain = valloc(size), *rounded = pvalloc(size);
        context("size %zu", size);
        CHECK((uintptr_t)plain % page_size() == 0 && (uintptr_t)rounded % page_size() == 0);
        COMPARE(malloc_usable_size(rounded), ==, chunk_size((size + page_size() - 1) & -page_size()) - 8);
    }
}

CASE(sized_frees_free, .ways = ON_KERF) {
    FOR_EACH(size, TIER_SIZES)
        for (size_t bytes = 0; bytes < 4 * MIB; bytes += *size) {
            free_sized(malloc(*size), *size);
            free_sized(realloc(malloc(*size * 2), *size), *size);
            free_aligned_sized(aligned_alloc(256, *size), 256, *size);
        }
    free_sized(NULL, 10);
    free_aligned_sized(NULL, 64, 64);
    COMPARE(kerf_stats().live, <, MIB);
}

static void *free_keeping_errno(void *block) {
    errno = EILSEQ;
    free(block);
    COMPARE(errno, ==, EILSEQ);
    return NULL;
}

static void contend_and_watch_errno(void) {
    static void *shared[64];
    uint64_t seed = (uintptr_t)&seed;
    for (int step = 0; step < 40000; step++) {
        void *block = malloc(random_size(&seed, 20));
        free_keeping_errno(__atomic_exchange_n(&shared[step % COUNT(shared)], block, __ATOMIC_ACQ_REL));
    }
}

CASE(free_keeps_errno) {
    FOR_EACH(size, TIER_SIZES)
        join_thread(start_thread(free_keeping_errno, malloc(*size)));
    run_in_threads(4, contend_and_watch_errno);
}

CASE(aliases_share_the_heap, .ways = ON_KERF, .not_musl = "the names that start with __libc_ are private in musl") {
#ifdef __GLIBC__
    FOR_EACH(size, TIER_SIZES) {
        free(__libc_realloc(malloc(*size), 2 * *size));
        free(__libc_calloc(1, *size));
        free(__libc_memalign(64, *size));
        free(__libc_valloc(*size));
        free(__libc_pvalloc(*size));
        cfree(__libc_malloc(*size));
        __libc_free(malloc(*size));
    }
    COMPARE(__libc_mallopt(M_MMAP_THRESHOLD, 65536), ==, 1);
    CHECK(is_mapped(malloc(70000)));
    COMPARE(__libc_mallinfo().hblks, ==, 1);
#endif
}
