/* The heap among the mappings of a program that manages pages itself. */
#include "test.h"

#include <sys/personality.h>

#define MUSL_BREAK "musl's sbrk never moves the break"

CASE(program_moves_the_break, .not_musl = MUSL_BREAK) {
    char *own[20];
    struct pile *piles[COUNT(own)];
    for (size_t i = 0; i < COUNT(own); i++) {
        own[i] = sbrk(10001);
        CHECK(own[i] != (void *)-1);
        memset(own[i], i + 1, 10001);
        piles[i] = pile_up(MIB, 16, 30000);
    }
    FOR_EACH(pile, piles)
        free_pile(*pile);
    malloc_trim(0);
    for (size_t i = 0; i < COUNT(own); i++)
        CHECK(all_bytes_are(own[i], 10001, i + 1));
}

CASE(heap_leaves_the_break_alone, .ways = ON_KERF, .not_musl = MUSL_BREAK) {
    char *start = sbrk(MIB);
    struct pile *pile = pile_up(8 * MIB, 16, 30000);
    CHECK(sbrk(0) == start + MIB && brk(start) == 0);
    free_pile(pile);
}

/* Maps the first free page above or below an address. */
static char *map_neighbour(const void *address, long direction) {
    for (uintptr_t page = (uintptr_t)address & -page_size();; page += direction * page_size()) {
        if (msync((void *)page, page_size(), MS_ASYNC) == 0)
            continue;
        char *mapped = mmap((void *)page, page_size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(mapped != MAP_FAILED);
        return memset(mapped, 0x77, page_size());
    }
}

static void hem_the_heap_in(void) {
    char *neighbours[24];
    struct pile *piles[COUNT(neighbours)];
    for (size_t i = 0; i < COUNT(neighbours); i++) {
        piles[i] = pile_up(2 * MIB, 16, i % 3 ? 30000 : 3 * MIB);
        neighbours[i] = map_neighbour(piles[i], i % 4 ? 1 : -1);
    }
    char *large = filled(8 * MIB, 2), *obstacle = map_neighbour(large + 8 * MIB, 1);
    large = realloc(large, 80 * MIB);
    CHECK(large && all_bytes_are(large, 8 * MIB, 2));
    free(large);
    FOR_EACH(pile, piles)
        free_pile(*pile);
    malloc_trim(0);
    CHECK(all_bytes_are(obstacle, page_size(), 0x77));
    FOR_EACH(neighbour, neighbours)
        CHECK(all_bytes_are(*neighbour, page_size(), 0x77));
}

CASE(mappings_in_the_heaps_way) {
    hem_the_heap_in();
}

static void turn_randomisation_off(void) {
    if (personality(ADDR_NO_RANDOMIZE | ADDR_COMPAT_LAYOUT) < 0)
        skip("personality is not allowed here");
}

CASE(fixed_legacy_layout, .before_exec = turn_randomisation_off) {
    hem_the_heap_in();
}

/* JavaScript engines and LuaJIT keep tags in the upper bits of a pointer. */
CASE(addresses_fit_in_48_bits) {
    FOR_EACH(size, TIER_SIZES)
        COMPARE((uintptr_t)malloc(*size) >> 48, ==, 0);
}

static void shrink_to_nothing(void) {
    free(realloc(malloc(15 * MIB), 1));
}

static void clear_a_table(void) {
    free(calloc(41 * MIB, 1));
}

static void align_a_buffer(void) {
    free(memalign(2 * MIB, 3 * MIB));
}

CASE(repeating_one_large_block_costs_nothing_more, .ways = ON_KERF) {
    void (*const steps[])(void) = {shrink_to_nothing, clear_a_table, align_a_buffer};
    FOR_EACH(step, steps) {
        for (int round = 0; round < 3000; round++)
            (*step)();
        COMPARE(mapping_count(), <, 200);
        COMPARE(kerf_stats().mapped, <, 200 * MIB);
        COMPARE(kerf_stats().idle, <, 16 * MIB);
    }
}

/* Each large block that is unmapped or moved can leave a scrap of its mapping behind. */
CASE(large_blocks_leave_no_trail_of_mappings) {
    void *blocks[64] = {0};
    uint64_t state = 1;
    long before = mapping_count();
    for (int step = 0; step < 20000; step++) {
        void **block = &blocks[random_below(&state, COUNT(blocks))];
        size_t size = 1 + random_below(&state, 128 * KIB << random_below(&state, 8));
        if (random_below(&state, 2)) {
            *block = realloc(*block, size);
        } else {
            free(*block);
            *block = memalign(16 << random_below(&state, 19), size);
        }
        CHECK(*block);
        if (step % 200 == 0)
            malloc_trim(0);
    }
    COMPARE(mapping_count() - before, <, 500);
}
