/* MPI libraries hook the C library's munmap, mremap and madvise to invalidate pinned buffers, and call
 * malloc under the lock that those hooks take. This program's definitions stand in for the hooks. */
#include "test.h"

#include <sys/syscall.h>

#define HOOKED .ways = SHARED | ARCHIVE | STATIC

static volatile uintptr_t watched_address;
static volatile size_t discard_count;

static void record_discard(void *start, size_t length) {
    discard_count++;
    if (watched_address - (uintptr_t)start < length)
        watched_address = 0;
}

int munmap(void *start, size_t length) {
    record_discard(start, length);
    return syscall(SYS_munmap, start, length);
}

void *mremap(void *start, size_t length, size_t new_length, int flags, ...) {
    record_discard(start, length);
    return (void *)syscall(SYS_mremap, start, length, new_length, flags, 0);
}

int madvise(void *start, size_t length, int advice) {
    if (advice == MADV_DONTNEED)
        record_discard(start, length);
    return syscall(SYS_madvise, start, length, advice);
}

CASE(hooks_see_every_discarded_page, HOOKED) {
    static const size_t sizes[] = {100 * KIB, 256 * KIB, 4 * MIB, 40 * MIB};
    FOR_EACH(size, sizes)
        for (int round = 0; round < 4; round++) {
            char *block = filled(*size, 1);
            watched_address = (uintptr_t)block + *size - page_size();
            if (round == 3)
                block = realloc(block, *size / 8);
            free(block);
            malloc_trim(0);
            context("a block of %zu bytes, round %d", *size, round);
            COMPARE(watched_address, ==, 0);
        }
}

CASE(small_allocations_call_no_hook, HOOKED) {
    thin_out(pile_up(32 * MIB, 20000, 60000), 2);
    usleep(700000);
    discard_count = 0;
    pile_up(48 * MIB, 32, 100000);
    COMPARE(discard_count, ==, 0);
}
