/* kerf_relocate: a thinned heap shrinks, and every block keeps its bytes, size and alignment. */
#include "toolbox.h"

struct cache {
    struct entry {
        char *block;
        size_t size, alignment;
    } *entries;
    size_t count, bytes;
};

static int byte_of(const struct entry *entry) {
    return entry->size % 251;
}

/* Keeps a tenth of the blocks, in a random order. */
static struct cache thinned_cache(size_t bytes, size_t smallest, size_t largest, size_t alignment) {
    uint64_t seed = bytes + smallest;
    struct cache cache = {malloc((bytes / smallest + 1) * sizeof *cache.entries), 0, 0};
    while (cache.bytes < bytes) {
        size_t size = smallest + random_below(&seed, largest - smallest + 1);
        struct entry entry = {alignment > 16 ? memalign(alignment, size) : malloc(size), size, alignment};
        memset(entry.block, byte_of(&entry), size);
        size_t place = random_below(&seed, cache.count + 1);
        cache.entries[cache.count++] = cache.entries[place];
        cache.entries[place] = entry;
        cache.bytes += size;
    }
    for (size_t kept = cache.count / 10; cache.count > kept;) {
        free(cache.entries[--cache.count].block);
        cache.bytes -= cache.entries[cache.count].size;
    }
    cache.entries = realloc(cache.entries, cache.count * sizeof *cache.entries);
    return cache;
}

/* Returns how many blocks moved. */
static size_t compact(struct cache cache) {
    size_t moved = 0;
    for (struct entry *entry = cache.entries; entry < cache.entries + cache.count; entry++) {
        size_t usable = malloc_usable_size(entry->block);
        char *old = entry->block;
        entry->block = kerf_relocate(old);
        moved += entry->block != old;
        CHECK(malloc_usable_size(entry->block) == usable && (uintptr_t)entry->block % entry->alignment == 0);
        CHECK(all_bytes_are(entry->block, entry->size, byte_of(entry)));
    }
    return moved;
}

static void discard(struct cache cache) {
    while (cache.count--)
        free(cache.entries[cache.count].block);
    free(cache.entries);
}

CASE(a_thinned_gibibyte_comes_within_30_percent_of_its_live_bytes, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    struct cache cache = thinned_cache(1024 * MIB, 256, 4096, 16);
    COMPARE(compact(cache), >, cache.count / 2);
    COMPARE(resident_growth(), <, cache.bytes * 13 / 10);
    COMPARE(compact(cache), ==, 0);
}

CASE(thinned_extents_are_released_too, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    struct cache cache = thinned_cache(512 * MIB, 9000, 120000, 16);
    COMPARE(compact(cache), >, cache.count / 2);
    COMPARE(resident_growth(), <, cache.bytes * 3 / 2);
    size_t passes = 0;
    while (compact(cache) != 0)
        COMPARE(++passes, <, 10);
}

KERF_CASE(alignment_is_kept) {
    static const size_t alignments[] = {64, 1024, 8192};
    FOR_EACH(alignment, alignments) {
        struct cache cache = thinned_cache(16 * MIB, 100, 12000, *alignment);
        COMPARE(compact(cache), >, 0);
        discard(cache);
    }
}

KERF_CASE(a_dense_heap_stays_as_it_is) {
    CHECK(kerf_relocate(NULL) == NULL);
    static void *blocks[5000];
    FOR_EACH(size, TIER_SIZES) {
        size_t count = *size < 10000 ? COUNT(blocks) : *size < MIB ? 200 : 2, moved = 0;
        for (size_t i = 0; i < count; i++)
            blocks[i] = malloc(*size);
        for (size_t i = 0; i < count; i++)
            moved += kerf_relocate(blocks[i]) != blocks[i];
        context("%zu bytes", *size);
        COMPARE(moved, <=, count / 50);
    }
}

static struct cache left_behind;

static void leave_a_cache(void) {
    left_behind = thinned_cache(32 * MIB, 16, 20000, 16);
}

static struct cache workers_caches[8];
static pthread_barrier_t all_have_arenas;

static void build_a_cache(void) {
    static _Atomic size_t next;
    free(malloc(1));
    pthread_barrier_wait(&all_have_arenas);
    workers_caches[next++] = thinned_cache(16 * MIB, 256, 3000, 16);
}

static int count_run_slot(const struct kerf_block *block, void *free_bytes) {
    if (block->tier == KERF_RUN && block->state != KERF_USED)
        *(size_t *)free_bytes += block->room;
    return 0;
}

KERF_CASE(many_threads_runs_are_packed_together) {
    size_t free_in_runs = 0;
    pthread_barrier_init(&all_have_arenas, NULL, COUNT(workers_caches));
    run_in_threads(COUNT(workers_caches), build_a_cache);
    FOR_EACH(cache, workers_caches)
        compact(*cache);
    kerf_heap_walk(count_run_slot, &free_in_runs);
    /* One partly filled run in each of about 70 classes. */
    COMPARE(free_in_runs, <, 70 * 64 * KIB);
}

static void compact_own_caches(void) {
    for (size_t largest = 100; largest < 200000; largest *= 4) {
        struct cache cache = thinned_cache(8 * MIB, largest / 2, largest, 16);
        compact(cache);
        discard(cache);
    }
}

KERF_CASE(other_threads_blocks_move_while_the_heap_is_busy) {
    run_in_thread(leave_a_cache);
    COMPARE(compact(left_behind), >, 0);
    start_busy_threads(2);
    run_in_threads(3, compact_own_caches);
    compact(left_behind);
}

KERF_CASE(misuse_is_named) {
    char *block = malloc(100);
    CHECK_STOPS(kerf_relocate(&block), "kerf_relocate", "invalid pointer: not from malloc");
    CHECK_STOPS(kerf_relocate(block + 16), "kerf_relocate", "invalid pointer: not the start of a block");
    CHECK_STOPS(free(OPAQUE(block)); kerf_relocate(block), "kerf_relocate", "use after free of a *block");
}
