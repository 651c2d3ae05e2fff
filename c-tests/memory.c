/* Memory goes back to the system, unasked and on request, and stays there. */
#include "test.h"

#define SPIKE (96 * MIB)

static void check_spike_recedes(size_t smallest, size_t largest, size_t keep_one_in) {
    struct pile *survivors = thin_out(pile_up(SPIKE, smallest, largest), keep_one_in);
    COMPARE(settled_growth(SPIKE / 4), <=, SPIKE / 4);
    free_pile(survivors);
}

CASE(spike_of_small_blocks, .ways = ON_KERF) {
    check_spike_recedes(32, 1000, 5000);
}

CASE(spike_of_medium_blocks, .ways = ON_KERF) {
    check_spike_recedes(9000, 120000, 20);
}

CASE(spike_of_large_blocks, .ways = ON_KERF) {
    free(malloc(8 * MIB));
    check_spike_recedes(200000, 4 * MIB, 12);
}

CASE(huge_block_goes_back_at_once) {
    free(filled(SPIKE, 1));
    COMPARE(resident_growth(), <, 8 * MIB);
}

CASE(mapped_blocks_go_back_at_once) {
    free_pile(pile_up(SPIKE / 2, 200000, 4 * MIB));
    COMPARE(resident_growth(), <, 2 * MIB);
}

CASE(shrinking_gives_the_tail_back) {
    for (size_t size = 64 * KIB; size <= 64 * MIB; size *= 4)
        for (size_t bytes = 0; bytes < 32 * MIB; bytes += size)
            CHECK(realloc(filled(size, 1), size / 64));
    COMPARE(settled_growth(24 * MIB), <=, 24 * MIB);
}

CASE(small_blocks_shrink_too) {
    for (int i = 0; i < 8000; i++)
        CHECK(realloc(filled(8000, 1), 40));
    COMPARE(resident_growth(), <, 8 * MIB);
}

CASE(small_aligned_blocks_give_up_their_page_as_they_grow, .ways = ON_KERF) {
    for (int i = 0; i < 10000; i++) {
        char *block = realloc(memset(memalign(4096, 8), 4, 8), 60);
        CHECK(block && all_bytes_are(block, 8, 4));
    }
    COMPARE(resident_growth(), <, 8 * MIB);
}

static void leave_survivors(void) {
    thin_out(pile_up(16 * MIB, 32, 1000), 4000);
    thin_out(pile_up(16 * MIB, 9000, 60000), 100);
    free_pile(pile_up(8 * MIB, 300000, 2 * MIB));
}

CASE(trim_reaches_every_thread, .ways = ON_KERF) {
    run_then_sleep(leave_survivors);
    run_in_thread(leave_survivors);
    leave_survivors();
    COMPARE(malloc_trim(0), ==, 1);
    COMPARE(resident_growth(), <, 8 * MIB);
    COMPARE(malloc_trim(0), ==, 0);
}

/* By default the memory would be gone before the trim. */
CASE(trim_keeps_its_pad, .ways = ON_KERF, .env = "KERF_PURGE_DELAY_MS=60000") {
    free_pile(pile_up(32 * MIB, 2000, 30000));
    COMPARE(malloc_trim(12 * MIB), ==, 1);
    COMPARE(resident_growth(), >, 8 * MIB);
    COMPARE(resident_growth(), <, 14 * MIB);
}

/* One survivor in every 64 KiB leaves no run empty, but most pages free. */
CASE(trim_frees_pages_between_small_survivors) {
    struct pile *survivors = thin_out(pile_up(64 * MIB, 500, 500), 100);
    if (page_size() > 4096)
        skip("the survivors share every page");
    malloc_trim(0);
    COMPARE(resident_growth(), <, 16 * MIB);
    pile_up(32 * MIB, 500, 500);
    free_pile(survivors);
}

CASE(shrinking_in_small_steps_gives_the_tail_back, .ways = PRELOADED | GLIBC) {
    for (size_t start = 100 * KIB; start < 50 * MIB; start *= 7)
        for (size_t bytes = 0; bytes < 24 * MIB; bytes += start) {
            char *buffer = filled(start, 3);
            for (size_t size = start; size > 600; size -= size / 50)
                CHECK((buffer = realloc(buffer, size)));
            CHECK(all_bytes_are(buffer, 600, 3));
        }
    COMPARE(resident_growth(), <, 8 * MIB);
}

/* glibc moves the pages of a mapped block, and lets a block at the top of its heap grow in place. */
CASE(resized_buffers_cost_what_is_written, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    enum { BUFFERS = 100 };
    static const size_t lives[][3] = {{150, 300, 900}, {6000, 700, 750}, {400, 1500, 3000}, {150, 300, 900}};
    FOR_EACH(sizes, lives) {
        if (sizes == &lives[3])
            free(malloc(20 * MIB));
        long before = resident_growth();
        for (int i = 0; i < BUFFERS; i++) {
            char *buffer = memset(malloc((*sizes)[0] * KIB), 5, 200);
            for (int step = 1; step < 3; step++)
                CHECK((buffer = realloc(buffer, (*sizes)[step] * KIB)));
            CHECK(all_bytes_are(buffer, 200, 5));
        }
        context("life %td", sizes - lives);
        COMPARE(resident_growth() - before, <, BUFFERS * 8 * page_size() + 2 * MIB);
    }
}

CASE(resized_blocks_use_one_mapping_each, .ways = PRELOADED | GLIBC) {
    enum { BLOCK_COUNT = 3000 };
    static const size_t resizings[][2] = {{300 * KIB, 3000}, {9 * MIB, 70 * KIB}, {130 * KIB, 200 * KIB}};
    FOR_EACH(sizes, resizings) {
        long before = mapping_count();
        for (int i = 0; i < BLOCK_COUNT; i++)
            CHECK(realloc(malloc((*sizes)[0]), (*sizes)[1]));
        context("from %zu to %zu bytes", (*sizes)[0], (*sizes)[1]);
        COMPARE(mapping_count() - before, <, BLOCK_COUNT + 10);
    }
}

/* After the last free nothing calls the heap, so whatever it has kept stays for good. */
CASE(little_stays_after_bursts, .ways = PRELOADED) {
    static const size_t ranges[][2] = {{40, 2000}, {10000, 90000}, {MIB, 5 * MIB}};
    FOR_EACH(range, ranges) {
        for (int burst = 0; burst < 3; burst++)
            free_pile(pile_up(150 * MIB, (*range)[0], (*range)[1]));
        context("blocks of %zu to %zu bytes", (*range)[0], (*range)[1]);
        COMPARE(resident_growth(), <, 150 * MIB / 4);
        malloc_trim(0);
    }
}

/* Every other block stays, so the gaps are no excess, and only time tells that they are unwanted. */
CASE(thousands_of_large_gaps_go_back, .ways = PRELOADED) {
    enum { HEAP = 220 * MIB };
    thin_out(pile_up(HEAP, 70000, 80000), 2);
    for (int round = 0; round < 100 && resident_growth() > HEAP / 10 * 7; round++) {
        work_lightly(1);
        for (int call = 0; call < 20000; call++)
            free(malloc(64));
    }
    COMPARE(resident_growth(), <=, HEAP / 10 * 7);
}

/* The time that a call takes is that of the pages it gives back. */
CASE(no_call_pays_for_a_lull, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    enum { CACHE = 200 * MIB };
    struct pile *piles[] = {pile_up(CACHE / 2, 100, 1000), pile_up(CACHE / 2, 9000, 40000)};
    thin_out(piles[0], 3000);
    thin_out(piles[1], 2);
    long resident = resident_growth();
    COMPARE(resident, >, CACHE / 2);
    usleep(700000);
    for (int call = 0; call < 60000 && resident > CACHE / 5 * 2; call++) {
        free(malloc(64));
        long before = resident;
        resident = resident_growth();
        COMPARE(before - resident, <=, 12 * MIB);
        if (call % 600 == 0)
            usleep(25000);
    }
    COMPARE(resident, <=, CACHE / 5 * 2);
}

/* A teardown returns its memory as it goes, and leaves no debt to its last calls. */
CASE(no_free_pays_for_a_teardown, .ways = PRELOADED, .env = "KERF_HUGE_PAGES=0", .not_emulated = QEMU_MEMORY) {
    static void *blocks[40000];
    uint64_t seed = 5;
    FOR_EACH(block, blocks)
        *block = filled(2000 + random_below(&seed, 6000), 1);
    long resident = resident_growth();
    for (size_t left = COUNT(blocks); left; left--) {
        void **chosen = &blocks[random_below(&seed, left)];
        free(*chosen);
        *chosen = blocks[left - 1];
        long before = resident;
        resident = resident_growth();
        COMPARE(before - resident, <=, 12 * MIB);
    }
    COMPARE(resident, <, 48 * MIB);
}
