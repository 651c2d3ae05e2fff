/* Huge pages go where memory is written, and nowhere else, and what is purged from them is free. */
#include "test.h"

#include <fcntl.h>

#define SPIKE (96 * MIB)
#define QEMU_ADVICE "qemu ignores huge-page advice"

CASE(untouched_buffers_of_every_size_stay_small) {
    for (size_t size = 64 * 1024; size <= 16 * MIB; size *= 2) {
        long before = resident_growth();
        for (size_t total = 0; total < 128 * MIB; total += size) {
            char *buffer = malloc(size);
            CHECK(buffer);
            *buffer = 1;
        }
        context("buffers of %zu bytes", size);
        COMPARE(resident_growth() - before, <, 24 * MIB);
    }
}

CASE(untouched_pages_stay_untouched) {
    for (size_t size = 4 * MIB; size <= 256 * MIB; size *= 4)
        for (int round = 0; round < 2; round++) {
            char *tables[64];
            size_t count = 256 * MIB / size;
            for (size_t i = 0; i < count; i++) {
                CHECK((tables[i] = calloc(size, 1)));
                for (size_t offset = 0; offset < size; offset += 2 * MIB)
                    CHECK(tables[i][offset]++ == 0);
            }
            context("tables of %zu bytes, round %d", size, round);
            COMPARE(resident_growth(), <, 32 * MIB);
            for (size_t i = 0; i < count; i++)
                free(tables[i]);
        }
}

/* Coroutine stacks and I/O buffers are mostly never written. */
CASE(barely_used_buffers_stay_small) {
    for (int i = 0; i < 1000; i++)
        *(char *)malloc(256 * KIB) = 1;
    COMPARE(resident_growth(), <, 64 * MIB);
}

/* Does now what khugepaged would do within minutes. */
static bool collapse_huge_page(const void *inside) {
    enum { COLLAPSE = 25 }; /* MADV_COLLAPSE, from Linux 6.1 */
    return madvise((void *)((uintptr_t)inside & -(2 * MIB)), 2 * MIB, COLLAPSE) == 0;
}

static void check_purged_pages_stay_away(bool by_trimming) {
    char *probe = mmap(NULL, 4 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    probe[2 * MIB] = 1;
    if (!collapse_huge_page(probe + 2 * MIB))
        skip("this kernel cannot collapse huge pages on request");
    munmap(probe, 4 * MIB);

    struct pile *piles[] = {pile_up(SPIKE / 2, 64, 1000), pile_up(SPIKE / 2, 9000, 60000)};
    piles[0] = thin_out(piles[0], 3000);
    piles[1] = thin_out(piles[1], 50);
    if (by_trimming)
        malloc_trim(0);
    long purged = settled_growth(SPIKE / 4);
    COMPARE(purged, <=, SPIKE / 4);
    FOR_EACH(pile, piles)
        for (struct pile *survivor = *pile; survivor; survivor = survivor->next)
            collapse_huge_page(survivor);
    COMPARE(resident_growth(), <, purged + 6 * MIB);
}

CASE(purged_pages_are_not_refilled, .ways = ON_KERF, .not_emulated = QEMU_ADVICE) {
    check_purged_pages_stay_away(false);
}

CASE(trimmed_pages_are_not_refilled, .ways = ON_KERF, .not_emulated = QEMU_ADVICE) {
    check_purged_pages_stay_away(true);
}

/* A heap that has earned huge pages for its small blocks, and has given them back. */
static void churn_densely(void) {
    for (int round = 0; round < 4; round++)
        free_pile(pile_up(24 * MIB, 32, 5000));
    malloc_trim(0);
}

CASE(sparse_table_costs_what_is_written, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    enum { ROWS = 900, ROW = 768 * KIB };
    churn_densely();
    for (int table = 0; table < 3; table++) {
        char *rows = table == 1 ? calloc(ROWS, ROW) : malloc(ROWS * ROW);
        CHECK(rows);
        for (size_t row = 0; row < ROWS; row++)
            memset(rows + row * ROW, 1, 3000);
        context("table %d", table);
        COMPARE(resident_growth(), <, ROWS * 2 * page_size() + 6 * MIB);
        free(rows);
    }
}

/* Each costs the page at its top, and one for the heap's own words. */
CASE(stacks_cost_what_is_written, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    static const size_t stacks[][2] = {{40 * KIB, 4000}, {72 * KIB, 4000}, {640 * KIB, 1000}, {8 * MIB, 300}};
    churn_densely();
    FOR_EACH(kind, stacks) {
        size_t size = (*kind)[0], count = (*kind)[1];
        long before = resident_growth();
        for (size_t i = 0; i < count; i++)
            memset((char *)malloc(size) + size - 2000, 1, 2000);
        context("stacks of %zu bytes", size);
        COMPARE(resident_growth() - before, <, count * 3 * page_size() + 4 * MIB);
    }
}

CASE(barely_written_io_buffers_cost_a_page, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    enum { BUFFERS = 10000 };
    for (int i = 0; i < BUFFERS; i++)
        memset(malloc(8 * KIB), 1, 100);
    COMPARE(resident_growth(), <, BUFFERS * page_size() * 5 / 4);
}

CASE(reused_tables_cost_what_is_written, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    enum { TABLES = 100, SIZE = 600 * KIB };
    static char *tables[TABLES];
    free(malloc(20 * MIB));
    for (int step = 0; step < 5 * TABLES; step++) {
        char **table = &tables[step % TABLES];
        free(*table);
        CHECK((*table = calloc(SIZE, 1)) && (*table)[SIZE / 2]++ == 0);
    }
    COMPARE(resident_growth(), <, TABLES * 4 * page_size() + 6 * MIB);
}

/* One buffer that was written is little evidence for hundreds. */
CASE(stacks_after_a_buffer_of_their_size, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    enum { STACKS = 400, SIZE = 3 * MIB };
    filled(SIZE, 1);
    for (int i = 0; i < STACKS; i++)
        memset((char *)malloc(SIZE) + SIZE - 2000, 1, 2000);
    COMPARE(resident_growth(), <, STACKS * 3 * page_size() + 6 * SIZE);
}

CASE(sparse_table_after_buffers_of_its_size, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    enum { ROWS = 200 };
    free(filled(150 * MIB, 1));
    char *rows = malloc(ROWS * MIB);
    CHECK(rows);
    for (size_t row = 0; row < ROWS; row++)
        rows[row * MIB] = 1;
    COMPARE(resident_growth(), <, ROWS * page_size() + 6 * MIB);
}

/* The rest of such a block's span would be resident too, in a huge page. */
CASE(round_blocks_with_a_header_cost_their_size, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    for (size_t size = 128 * KIB; size <= MIB; size *= 2) {
        long before = resident_growth();
        for (size_t total = 0; total < 48 * MIB; total += size)
            filled(size + 32, 1);
        context("blocks of %zu bytes and a header", size);
        COMPARE(resident_growth() - before, <, 48 * MIB + 48 * MIB / size * page_size() + 5 * MIB);
    }
}

/* As with connections' buffers, of which only the busy ones fill. */
CASE(buffers_of_which_few_are_written, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    enum { BUFFERS = 200, SIZE = 600 * KIB };
    for (int i = 0; i < BUFFERS; i++)
        memset(malloc(SIZE), 1, i % 4 ? 1 : SIZE);
    COMPARE(resident_growth(), <, BUFFERS / 4 * SIZE + BUFFERS * 2 * page_size() + 8 * MIB);
}

/* Each request fills scratch buffers, and leaves a slightly longer block that it has barely used. */
CASE(sparse_blocks_between_scratch_buffers_of_their_size, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    static const size_t requests[][3] = {{1100 * KIB, 1, 60}, {4200 * KIB, 6, 60}, {33 * MIB, 2, 20}};
    FOR_EACH(kind, requests) {
        size_t size = (*kind)[0], buffers = (*kind)[1], count = (*kind)[2];
        long before = resident_growth();
        for (size_t request = 0; request < count; request++) {
            for (size_t buffer = 0; buffer < buffers; buffer++)
                free(filled(size, 1));
            *(char *)malloc(size + size / 4) = 1;
        }
        context("buffers of %zu bytes", size);
        COMPARE(resident_growth() - before, <, 8 * size + 4 * MIB);
    }
}

CASE(sparse_aligned_blocks_between_written_ones, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    enum { SIZE = 2 * MIB };
    for (int request = 0; request < 100; request++) {
        free(memset(memalign(SIZE, SIZE), 1, SIZE));
        *(char *)memalign(SIZE, SIZE) = 1;
    }
    COMPARE(resident_growth(), <, 12 * SIZE);
}

CASE(arrays_share_the_huge_pages_at_their_ends, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    enum { ARRAYS = 12, SIZE = 8 * MIB + 600 * KIB };
    for (int i = 0; i < ARRAYS; i++)
        filled(SIZE, 1);
    COMPARE(resident_growth(), <, ARRAYS * SIZE + 6 * MIB);
}

CASE(grown_vectors_cost_their_size, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    enum { VECTORS = 30, SIZE = 4 * MIB };
    for (int i = 0; i < VECTORS; i++) {
        char *vector = NULL;
        for (size_t size = 64 * KIB; size <= SIZE; size *= 2)
            vector = memset(realloc(vector, size), 1, size);
    }
    COMPARE(resident_growth(), <, VECTORS * SIZE + 16 * MIB);
}

CASE(dense_heap_gets_huge_pages, .ways = PRELOADED, .not_emulated = QEMU_ADVICE) {
    require_huge_pages();
    pile_up(40 * MIB, 24, 600);
    pile_up(40 * MIB, 5000, 8000);
    COMPARE(huge_page_bytes(), >, 64 * MIB);
}

CASE(filled_callocs_get_huge_pages, .ways = PRELOADED, .not_emulated = QEMU_ADVICE) {
    static const size_t sizes[] = {44 * MIB, 150 * MIB};
    require_huge_pages();
    FOR_EACH(size, sizes) {
        free(memset(calloc(*size, 1), 1, *size));
        long before = page_faults();
        for (int round = 0; round < 4; round++)
            free(memset(calloc(*size, 1), 1, *size));
        context("arrays of %zu bytes", *size);
        COMPARE((page_faults() - before) / 4, <, *size / page_size() / 8);
    }
}

static uint64_t entry_of(int table, uint64_t index) {
    uint64_t entry;
    CHECK(pread(table, &entry, sizeof entry, index * sizeof entry) == sizeof entry);
    return entry;
}

/* Whether the kernel keeps a whole huge page here for the part of it that is still mapped. */
static bool pins_a_huge_page(const void *address) {
    enum { FRAME_BITS = 55, IS_HUGE = 1 << 22 };
    static int frames, flags;
    if (!frames)
        frames = open("/proc/self/pagemap", O_RDONLY), flags = open("/proc/kpageflags", O_RDONLY);
    uint64_t frame = frames < 0 ? 0 : entry_of(frames, (uintptr_t)address / 4096) % (1ULL << FRAME_BITS);
    if (flags < 0 || !frame)
        skip("this user may not see page frames");
    unsigned char resident[2 * MIB / 4096];
    return entry_of(flags, frame) & IS_HUGE &&
           (mincore((void *)((uintptr_t)address & -(2 * MIB)), 2 * MIB, resident) != 0 ||
            memchr(resident, 0, sizeof resident));
}

/* The resident size falls even if the huge pages stay whole, and then the machine gains nothing. */
static void check_purged_pages_are_free(bool by_trimming) {
    require_huge_pages();
    struct pile *piles[] = {pile_up(SPIKE / 2, 100, 900), pile_up(SPIKE / 2, 5000, 8000)};
    COMPARE(huge_page_bytes(), >, SPIKE / 2);
    piles[0] = thin_out(piles[0], 2000);
    piles[1] = thin_out(piles[1], 150);
    if (by_trimming)
        malloc_trim(0);
    COMPARE(settled_growth(SPIKE / 8), <=, SPIKE / 8);
    size_t pinning = 0;
    FOR_EACH(pile, piles)
        for (struct pile *survivor = *pile; survivor; survivor = survivor->next)
            pinning += pins_a_huge_page(survivor);
    /* The kernel may find a page busy, and leave it. */
    COMPARE(pinning, <=, 6);
}

CASE(purged_pages_are_free, .ways = PRELOADED, .not_emulated = QEMU_ADVICE) {
    check_purged_pages_are_free(false);
}

CASE(trimmed_pages_are_free, .ways = PRELOADED, .not_emulated = QEMU_ADVICE) {
    check_purged_pages_are_free(true);
}
