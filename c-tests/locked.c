/* Locked memory, which the kernel will not take back. */
#include "test.h"

#include <sys/resource.h>

/* madvise fails on locked pages, so they are neither gone nor zero. */
CASE(calloc_after_freeing_locked_pages) {
    FOR_EACH(size, TIER_SIZES) {
        char *blocks[200];
        size_t count = *size < 50 * KIB ? COUNT(blocks) : 1 + 8 * MIB / *size;
        context("blocks of %zu bytes", *size);
        for (size_t i = 0; i < count; i++) {
            blocks[i] = filled(*size, 0xaa);
            CHECK(i % 8 || mlock(blocks[i] + *size / 2, 1) == 0);
        }
        errno = EDOM;
        for (size_t i = 0; i < count; i++)
            free(blocks[i]);
        COMPARE(errno, ==, EDOM);
        malloc_trim(0);
        for (size_t i = 0; i < count; i++)
            CHECK((blocks[i] = calloc(1, *size)) && all_bytes_are(blocks[i], *size, 0));
        munlockall();
    }
}

CASE(one_locked_page_pins_little, .ways = ON_KERF) {
    struct pile *pile = pile_up(64 * MIB, 100, 5000), *middle = pile;
    for (int skipped = 0; skipped < 12000; skipped++)
        middle = middle->next;
    CHECK(mlock(middle, 1) == 0);
    free_pile(pile);
    malloc_trim(0);
    COMPARE(resident_growth(), <, 8 * MIB);
}

CASE(mlockall_pins_little, .not_emulated = QEMU_MEMORY) {
    struct pile *pile = pile_up(4 * MIB, 16, 4000);
    COMPARE(proc_number("/proc/self/status", "VmSize:") * KIB, <, 32 * MIB);
    if (mlockall(MCL_CURRENT | MCL_FUTURE) != 0)
        skip("this user may not lock that much");
    free_pile(pile);
    malloc_trim(0);
    for (int round = 0; round < 3; round++) {
        use_heap();
        free_pile(pile_up(16 * MIB, 16, 40000));
    }
    COMPARE(resident_growth(), <, 48 * MIB);
}

CASE(trim_returns_locked_memory, .not_emulated = QEMU_MEMORY) {
    static const size_t ranges[][2] = {{MIB, 3 * MIB}, {2000, 30000}};
    if (geteuid() != 0 || mlockall(MCL_FUTURE) != 0)
        skip("this user may not lock that much");
    FOR_EACH(range, ranges) {
        context("blocks of %zu to %zu bytes", (*range)[0], (*range)[1]);
        free_pile(pile_up(48 * MIB, (*range)[0], (*range)[1]));
        malloc_trim(0);
        COMPARE(resident_growth(), <, 8 * MIB);
    }
}

/* Past this limit mmap says EAGAIN, and malloc must still say ENOMEM. */
CASE(locked_memory_limit, .ways = ON_KERF, .not_emulated = QEMU_MEMORY) {
    size_t bytes;
    set_limit(RLIMIT_MEMLOCK, 8 * MIB);
    CHECK(geteuid() != 0 || setuid(65534) == 0);
    CHECK(mlockall(MCL_FUTURE) == 0);
    for (int round = 0; round < 2; round++) {
        /* Few sizes, because each class in use may leave most of a 64 KiB run empty. */
        free_pile(pile_up_until_refused(3000, 4000, &bytes));
        COMPARE(bytes, >=, 5 * MIB);
    }
    void *zeros = calloc(4, MIB);
    CHECK(zeros && all_bytes_are(zeros, 4 * MIB, 0));
}

CASE(refused_purges_are_not_tried_again, .ways = PRELOADED, COUNTED, .not_emulated = QEMU_MEMORY) {
    enum { HEAP = 3 * MIB, SIZE = 15000, HOLES = HEAP / SIZE / 2 };
    struct pile *pile = pile_up(HEAP, SIZE, SIZE), *small = pile_up(HEAP / 4, 200, 200);
    if (mlockall(MCL_CURRENT | MCL_FUTURE) != 0)
        skip("this user may not lock that much");
    thin_out(pile, 2);
    thin_out(small, 1000);
    work_lightly(80);
    long refused = counter("purges_refused");
    COMPARE(refused, >, 0);
    COMPARE(refused, <, 2 * HOLES);
}
