/* Many short-lived threads trade blocks of every size and check every byte, while the main thread
 * trims, forks and reads statistics. STRESS_SECONDS and STRESS_SEED set the length and the choices. */
#include "test.h"

#include <stdatomic.h>
#include <time.h>

enum { THREADS = 24, PRIVATE_SLOTS = 300 };

/* A block starts with this, and the rest of its usable bytes are the stamp's low byte. */
struct stamped {
    size_t usable;
    uint64_t stamp;
};

static struct stamped *_Atomic shared[4096];

/* Set between rounds, so that the heap sees spikes, lulls and shifts from one size to another. */
static struct {
    unsigned max_log2;
    size_t shared_slots, free_percent;
} phase;

static void *stamp(struct stamped *block, size_t size, uint64_t *seed) {
    CHECK(block && (uintptr_t)block % 16 == 0);
    *block = (struct stamped){malloc_usable_size(block), random_below(seed, SIZE_MAX)};
    COMPARE(block->usable, >=, size);
    memset(block + 1, block->stamp, block->usable - sizeof *block);
    return block;
}

static void check_contents(const struct stamped *block, size_t length) {
    if (!all_bytes_are(block + 1, length - sizeof *block, block->stamp))
        fail("the %zu-byte block at %p has changed", block->usable, (void *)block);
}

static void release(struct stamped *block) {
    if (block) {
        COMPARE(malloc_usable_size(block), ==, block->usable);
        check_contents(block, block->usable);
        free(block);
    }
}

static void *allocate(size_t size, uint64_t *seed) {
    size_t how = random_below(seed, 8), alignment = 32 << random_below(seed, 10);
    void *block = how == 0 ? calloc(1, size) : how == 1 ? memalign(alignment, size) : malloc(size);
    CHECK(block && (how != 0 || all_bytes_are(block, size, 0)) && (how != 1 || (uintptr_t)block % alignment == 0));
    return block;
}

static struct stamped *replace(struct stamped *old, uint64_t *seed) {
    size_t size = sizeof *old + random_size(seed, random_below(seed, 4000) ? phase.max_log2 : 25);
    if (old && random_below(seed, 5) == 0) {
        size_t kept = old->usable < size ? old->usable : size;
        struct stamped *moved = realloc(old, size);
        CHECK(moved);
        check_contents(moved, kept);
        return stamp(moved, size, seed);
    }
    release(old);
    return random_below(seed, 100) < phase.free_percent ? NULL : stamp(allocate(size, seed), size, seed);
}

static void *trade(void *first_seed) {
    struct stamped *own[PRIVATE_SLOTS] = {0};
    uint64_t seed = (uintptr_t)first_seed;
    for (size_t steps = random_below(&seed, phase.max_log2 > 14 ? 1500 : 15000); steps > 0; steps--) {
        struct stamped **slot = &own[random_below(&seed, PRIVATE_SLOTS)];
        *slot = replace(*slot, &seed);
        if (steps % 3 == 0)
            *slot = atomic_exchange(&shared[random_below(&seed, phase.shared_slots)], *slot);
    }
    FOR_EACH(slot, own)
        release(*slot);
    return NULL;
}

static void release_shared(void) {
    FOR_EACH(slot, shared)
        release(atomic_exchange(slot, NULL));
    use_heap();
}

static void disturb(uint64_t *seed) {
    size_t how = random_below(seed, 48);
    if (how < 4)
        malloc_trim(0);
    else if (how < 8)
        COMPARE(mallinfo2().arena, >=, 0);
    else if (how == 8)
        run_in_child(release_shared);
}

static long setting(const char *name, long fallback) {
    return getenv(name) ? atol(getenv(name)) : fallback;
}

CASE(threads_trade_blocks) {
    uint64_t seed = setting("STRESS_SEED", 1);
    context("STRESS_SEED=%lu", seed);
    time_t end = time(NULL) + setting("STRESS_SECONDS", 1);
    while (time(NULL) <= end) {
        pthread_t threads[THREADS];
        phase.max_log2 = 6 + random_below(&seed, 14);
        phase.shared_slots = COUNT(shared) >> random_below(&seed, 10);
        phase.free_percent = random_below(&seed, 90);
        FOR_EACH(thread, threads)
            *thread = start_thread(trade, (void *)random_below(&seed, SIZE_MAX));
        FOR_EACH(thread, threads) {
            disturb(&seed);
            join_thread(*thread);
        }
    }
    release_shared();
    malloc_trim(0);
    struct mallinfo2 left = mallinfo2();
    COMPARE(left.uordblks + left.hblkhd, <, 2 * MIB);
}
