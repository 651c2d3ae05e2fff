/* KERF_STATS says which of the heap's rules a program has set off. Some counters are checked with
 * their rules, in other programs. */
#include "test.h"

#define COUNTED_ONCE .ways = PRELOADED, COUNTED

/* The cache is flushed if an epoch ends while the program runs. */
CASE(small_program_sets_off_little, .ways = ON_KERF, .env = "KERF_STATS=1",
     .prints = "kerf: *mapped\nkerf: caches_granted 1\n?(kerf: caches_flushed +([0-9])\n)?(kerf: stacks_deepened +([0-9])\n)") {
    free(filled(100, 1));
}

static void churn(void) {
    for (int round = 0; round < 20; round++)
        free_pile(pile_up(200 * KIB, 16, 2000));
}

CASE(caches, COUNTED_ONCE) {
    churn();
    for (int thread = 0; thread < 5; thread++)
        run_then_sleep(churn);
    COMPARE(counter("caches_granted"), >=, 6);
    COMPARE(counter("stacks_deepened"), >, 100);
    malloc_trim(0);
    COMPARE(counter("caches_taken"), >=, 5);
    COMPARE(counter("caches_flushed"), >=, 1);
}

CASE(cache_limit, COUNTED_ONCE) {
    for (int thread = 0; thread < 40; thread++)
        run_then_sleep(churn);
    for (int round = 0; round < 100; round++)
        free_pile(pile_up(4 * MIB, 5000, 50000));
    COMPARE(counter("stacks_limited"), >, 0);
}

CASE(arenas, COUNTED_ONCE) {
    start_busy_threads(4);
    for (int look = 0; look < 2000 && !counter("arenas_left"); look++)
        usleep(10000);
    COMPARE(counter("arenas_left"), >, 0);
    COMPARE(counter("arenas_made"), >, 0);
}

static void allocate_as_a_worker(void) {
    churn();
    COMPARE(counter("arenas_inherited"), >=, 1);
}

CASE(inherited_arena, COUNTED_ONCE) {
    pile_up(8 * MIB, 16, 2000);
    run_in_child(allocate_as_a_worker);
}

CASE(huge_pages, COUNTED_ONCE, .not_emulated = "qemu ignores huge-page advice") {
    require_huge_pages();
    for (int i = 0; i < 3; i++)
        free(calloc(40, MIB));
    COMPARE(counter("blocks_seen_sparse"), >, 0);
    COMPARE(counter("blocks_seen_dense") + counter("huge_page_bytes"), ==, 0);
    for (int i = 0; i < 3; i++)
        free(filled(70 * MIB, 1));
    COMPARE(counter("blocks_seen_dense"), >, 0);
    COMPARE(counter("huge_page_bytes"), >=, 12 * MIB);
    thin_out(pile_up(16 * MIB, 500, 500), 1000);
    malloc_trim(0);
    COMPARE(counter("huge_pages_split"), >=, 4);
}

/* A pause of the whole process loses what it has earned, so there is no telling how long this takes. */
static void earn_idle_spans(void) {
    for (int round = 0; round < 200 && mallinfo2().keepcost < 8 * MIB; round++)
        free_pile(pile_up(12 * MIB, 5000, 50000));
}

CASE(idle_spans, COUNTED_ONCE) {
    free_pile(pile_up(12 * MIB, 5000, 50000));
    COMPARE(counter("idle_excess_bytes"), >, 4 * MIB);
    COMPARE(counter("allowance_earned_bytes"), ==, 0);
    earn_idle_spans();
    COMPARE(counter("allowance_earned_bytes"), >, 4 * MIB);
    settled_growth(2 * MIB);
    COMPARE(counter("idle_stale_bytes"), >, MIB);
}

CASE(idle_spans_at_the_peak, COUNTED_ONCE) {
    for (int round = 0; round < 5 && !counter("idle_at_peak_bytes"); round++) {
        earn_idle_spans();
        CHECK(calloc(40, MIB));
    }
    COMPARE(counter("idle_at_peak_bytes"), >, 2 * MIB);
}

CASE(unmapping, COUNTED_ONCE) {
    free(malloc(50 * MIB));
    COMPARE(counter("unmapped_bytes"), >=, 50 * MIB);
}

CASE(gaps_filled, COUNTED_ONCE) {
    thin_out(pile_up(24 * MIB, 1500, 1500), 10);
    pile_up(24 * MIB, 2400, 2400);
    COMPARE(counter("gaps_filled_bytes"), >, 2 * MIB);
}

CASE(gaps_in_excess, COUNTED_ONCE) {
    thin_out(pile_up(80 * MIB, 5000, 8000), 100);
    COMPARE(counter("idle_excess_bytes"), >, 16 * MIB);
}

CASE(gaps_outgrown, COUNTED_ONCE) {
    thin_out(pile_up(48 * MIB, 20000, 20000), 2);
    pile_up(24 * MIB, 60000, 60000);
    settled_growth(56 * MIB);
    COMPARE(counter("idle_at_peak_bytes"), >, 4 * MIB);
}

CASE(gaps_stale_and_trimmed, COUNTED_ONCE) {
    struct pile *half = thin_out(pile_up(32 * MIB, 40000, 60000), 2);
    settled_growth(22 * MIB);
    COMPARE(counter("idle_stale_bytes"), >, 8 * MIB);
    COMPARE(counter("trimmed_bytes"), ==, 0);
    thin_out(half, 2);
    malloc_trim(0);
    COMPARE(counter("trimmed_bytes"), >, 4 * MIB);
}
