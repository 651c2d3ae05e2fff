/* Free memory serves the next request, of whatever size, before fresh memory does. */
#include "test.h"

CASE(memory_moves_between_sizes) {
    static const size_t sizes[] = {48, 400, 3000, 40000, 700000, 200};
    FOR_EACH(size, sizes) {
        struct pile *pile = pile_up(40 * MIB, *size, *size);
        context("blocks of %zu bytes", *size);
        COMPARE(resident_growth(), <, 64 * MIB);
        free_pile(pile);
    }
}

CASE(idle_memory_makes_way_for_a_huge_block, .ways = ON_KERF) {
    thin_out(pile_up(64 * MIB, 64, 20000), 500);
    filled(64 * MIB, 1);
    COMPARE(resident_growth(), <, 96 * MIB);
}

/* Each is a little too long for the space that the last one left. */
CASE(ever_larger_buffers_reuse_their_pages, .not_emulated = "qemu never puts a new mapping beside an old one") {
    free(filled(30 * MIB, 1));
    for (int round = 0; round < 3; round++)
        for (size_t size = 4 * MIB; size < 28 * MIB; size += MIB / 2) {
            free(filled(size, 1));
            COMPARE(resident_growth(), <, 48 * MIB);
        }
}

CASE(aligned_blocks_waste_little) {
    for (int i = 0; i < 4000; i++) {
        memset(memalign(4096, 4096), 1, 4096);
        memset(memalign(64, 100), 1, 100);
    }
    COMPARE(resident_growth(), <, 40 * MIB);
    for (int i = 0; i < 100; i++)
        memset(memalign(2 * MIB, 100), 1, 100);
    COMPARE(resident_growth(), <, 48 * MIB);
}

CASE(long_churn_does_not_creep) {
    static void *blocks[4000];
    uint64_t seed = 1;
    size_t live = 0;
    for (int step = 0; step < 150000; step++) {
        void **slot = &blocks[random_below(&seed, COUNT(blocks))];
        live -= malloc_usable_size(*slot);
        free(*slot);
        *slot = filled(random_size(&seed, 16), 1);
        live += malloc_usable_size(*slot);
    }
    COMPARE(resident_growth(), <, live * 3 / 2 + 8 * MIB);
}

static void use_buffers(size_t count, size_t size) {
    void *buffers[count];
    for (size_t i = 0; i < count; i++)
        buffers[i] = filled(size, 1);
    for (size_t i = 0; i < count; i++)
        free(buffers[i]);
}

/* Without huge pages, so that a buffer which came back in a few faults does not pass for a kept one. */
CASE(loops_keep_their_buffers, .ways = PRELOADED, .env = "KERF_HUGE_PAGES=0") {
    static const size_t loops[][2] = {{1, 300 * KIB}, {40, 48 * KIB}, {3, 2 * MIB}, {1, 11 * MIB}};
    FOR_EACH(loop, loops) {
        size_t count = (*loop)[0], size = (*loop)[1];
        long free_rounds = 0;
        /* A pause of the whole process rightly ends the keeping, and then it is earned again. */
        for (int round = 0; round < 30; round++) {
            long before = page_faults();
            use_buffers(count, size);
            free_rounds += (size_t)(page_faults() - before) <= count * size / page_size() / 50;
        }
        context("%zu buffers of %zu bytes", count, size);
        COMPARE(free_rounds, >=, 15);
    }
}

/* A cache's values grow, and a few of each generation stay. glibc takes 1.9 times what is live. */
CASE(drifting_sizes_use_each_others_gaps, .ways = PRELOADED | GLIBC) {
    enum { GENERATION = 32 * MIB, KEPT = 60 };
    size_t live = GENERATION;
    for (size_t size = 200; size < 30000; size *= 2) {
        thin_out(pile_up(GENERATION, size, size + size / 2), KEPT);
        live += GENERATION / KEPT;
    }
    COMPARE(peak_growth(), <, 2 * live);
}

/* An array program's temporaries, none of which fits where the last ones were. */
CASE(idle_pages_go_before_the_peak_rises, .ways = PRELOADED) {
    enum { MOST_LIVE = 60 * MIB };
    free(filled(30 * MIB, 1));
    for (int round = 0; round < 8; round++) {
        void *arrays[10];
        FOR_EACH(array, arrays) {
            *array = filled(MOST_LIVE / COUNT(arrays), 1);
            if (round == 7)
                filled(140 * KIB, 1);
        }
        FOR_EACH(array, arrays)
            free(*array);
    }
    memset(calloc(MOST_LIVE, 1), 1, MOST_LIVE);
    COMPARE(peak_growth(), <, MOST_LIVE + MOST_LIVE / 5);
}

/* glibc has to skip to the next page boundary after each block's header. */
CASE(page_aligned_blocks_cost_no_more_than_on_glibc, .ways = PRELOADED | GLIBC) {
    static const size_t pages[] = {1, 2, 4, 16};
    FOR_EACH(length, pages) {
        size_t size = *length * page_size(), count = 32 * MIB / size;
        long before = resident_growth();
        for (size_t i = 0; i < count; i++)
            memset(aligned_alloc(page_size(), size), 1, size);
        context("blocks of %zu pages", *length);
        COMPARE(resident_growth() - before, <, count * (size + page_size()) + 3 * MIB);
    }
}

CASE(pages_with_a_header_waste_little, .ways = PRELOADED | GLIBC) {
    for (size_t size = 4 * KIB + 72; size < 70 * KIB; size = 2 * size - 72) {
        long before = resident_growth();
        pile_up(40 * MIB, size, size);
        context("blocks of %zu bytes", size);
        COMPARE(resident_growth() - before, <, 44 * MIB);
    }
}
