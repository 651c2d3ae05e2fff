/* Each kind of misuse, on each tier, must abort with one line that names it. */
#include "test.h"

#include <sys/resource.h>
#include <sys/wait.h>

#define ADDRESS "0x+([0-9a-f])"
#define REST_OF_LINE "*([!\n])\n"

static size_t size;   /* of the block being misused */
static char *victim;
static char *crowd[400];
static size_t crowd_count;

/* A size's first blocks are chunks and later ones come from runs, so both situations are tried. */
static void allocate_victim(bool in_a_crowd) {
    crowd_count = !in_a_crowd ? 2 : size < 10000 ? COUNT(crowd) : 8;
    for (size_t i = 0; i < crowd_count; i++) {
        if (i == crowd_count / 4 * 3 + (crowd_count == 2))
            victim = malloc(size);
        crowd[i] = malloc(size);
    }
}

static void free_crowd(void) {
    for (size_t i = 0; i < crowd_count; i++)
        free(crowd[i]);
}

static void check_stopped(void (*misuse)(void), const char *pattern) {
    struct outcome outcome = capture(misuse);
    if (!WIFSIGNALED(outcome.status) || WTERMSIG(outcome.status) != SIGABRT)
        fail("%swait status %#x instead of an abort", outcome.output, outcome.status);
    char whole[300];
    snprintf(whole, sizeof whole, "kerf: %s" REST_OF_LINE "?(qemu: *)", pattern);
    check_matches(outcome.output, whole);
}

static void (*tier_misuse)(void);
static const char *tier_pattern;
static bool tier_in_a_crowd;

static void check_one_tier(void) {
    allocate_victim(tier_in_a_crowd);
    check_stopped(tier_misuse, tier_pattern);
}

static void check_tiers(size_t smallest, size_t largest, void (*misuse)(void), const char *pattern) {
    tier_misuse = misuse;
    tier_pattern = pattern;
    FOR_EACH(tier, TIER_SIZES)
        for (int crowded = 0; crowded <= 1 && *tier >= smallest && *tier <= largest; crowded++) {
            size = *tier;
            tier_in_a_crowd = crowded;
            context("a block of %zu bytes%s", size, crowded ? " in a crowd" : "");
            run_in_child(check_one_tier);
        }
}

#define MISUSE(name, smallest, largest, pattern)             \
    static void commit_##name(void);                         \
    CASE(name, .ways = ON_KERF) {                            \
        check_tiers(smallest, largest, commit_##name, pattern); \
    }                                                        \
    static void commit_##name(void)
#define EVERY_TIER 0, SIZE_MAX
#define HEAP_TIERS 0, 100000
#define CHUNK_TIER 20000, 100000
#define SHARED_EXTENT 20000, 20000 /* a chunk that is alone in its extent goes to no bin */
#define MISUSE_ON(tiers, name, pattern) MISUSE(name, tiers, pattern)

/* Memory that has been merged or unmapped no longer says what it was. */
#define FREED(call) call "(" ADDRESS "): @(double free|invalid pointer|*freed)"

static void free_victim(void) {
    free(victim);
}

MISUSE(double_free, 0, 20000, "free(" ADDRESS "): double free of a +([0-9])-byte block") {
    free_victim();
    free_victim();
}

MISUSE(double_free_of_a_large_block, 100000, SIZE_MAX, FREED("free")) {
    free_victim();
    free_victim();
}

MISUSE_ON(EVERY_TIER, double_free_after_many_others, FREED("free")) {
    free_victim();
    free_crowd();
    free_victim();
}

MISUSE_ON(EVERY_TIER, double_free_after_trimming, FREED("free")) {
    free_crowd();
    free_victim();
    malloc_trim(0);
    free_victim();
}

MISUSE_ON(EVERY_TIER, second_free_in_another_thread, FREED("free")) {
    run_in_thread(free_crowd); /* libc allocates for its first thread, and could be given the victim */
    free_victim();
    run_in_thread(free_victim);
}

MISUSE_ON(EVERY_TIER, first_free_in_a_sleeping_thread, FREED("free")) {
    run_then_sleep(free_victim);
    free_victim();
}

MISUSE_ON(EVERY_TIER, both_frees_in_other_threads, FREED("free")) {
    run_in_thread(free_victim);
    run_in_thread(free_victim);
}

MISUSE_ON(EVERY_TIER, double_free_of_an_aligned_block, FREED("free")) {
    victim = memalign(4096, size);
    free_victim();
    free_victim();
}

MISUSE_ON(EVERY_TIER, double_free_by_free_sized, FREED("free?(_sized)")) {
    free_victim();
    free_sized(victim, size);
}

#ifdef __GLIBC__ /* musl's realloc returns a block */
MISUSE_ON(EVERY_TIER, free_after_realloc_to_zero, FREED("free")) {
    CHECK(!realloc(OPAQUE(victim), 0));
    free_victim();
}
#endif

MISUSE_ON(HEAP_TIERS, free_after_realloc_moved_it, FREED("free")) {
    CHECK(realloc(OPAQUE(victim), 50 * MIB));
    free_victim();
}

MISUSE_ON(EVERY_TIER, realloc_of_a_freed_block, FREED("realloc")) {
    free_victim();
    CHECK(realloc(victim, size));
}

#define INVALID(call) call "(" ADDRESS "): invalid pointer"

MISUSE_ON(EVERY_TIER, free_of_a_misaligned_pointer, INVALID("free")) {
    free(OPAQUE(victim + 8));
}

static char *interior(size_t offset) {
    memset(victim, 0, offset);
    return OPAQUE(victim + offset);
}

MISUSE_ON(EVERY_TIER, free_of_an_interior_pointer, INVALID("free")) {
    free(interior(16));
}

MISUSE_ON(EVERY_TIER, realloc_of_an_interior_pointer, INVALID("realloc")) {
    CHECK(realloc(interior(size < 8192 ? size / 48 * 16 + 16 : 4096), size));
}

MISUSE(free_of_an_interior_pointer_after_a_copied_header, 1000, SIZE_MAX, "free(" ADDRESS "): ") {
    char *inside = interior(size < 8192 ? 256 : 4096);
    memcpy(inside - 16, victim - 16, 16);
    free(inside);
}

static void *foreign;

static void free_foreign(void) {
    free(foreign);
}

static void realloc_foreign(void) {
    CHECK(realloc(foreign, 100));
}

CASE(pointers_from_elsewhere, .ways = ON_KERF) {
    static _Alignas(16) size_t global[8] = {0, 33, 0, 0, 0, 33};
    _Alignas(16) size_t local[8] = {0, 33, 0, 0, 0, 33};
    size_t *mapping = mmap(NULL, 3 * page_size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *unreadable = (char *)mapping + page_size(), *real = malloc(24);
    mapping[1] = page_size() | 2;
    mprotect(unreadable, page_size(), PROT_NONE);
    munmap(unreadable + page_size(), page_size());
    void *pointers[] = {global + 2, local + 2, mapping + 2, unreadable + 16, unreadable + page_size() + 16,
                        (void *)16, MAP_FAILED, (void *)-16, (void *)0x7878787878787870, free_foreign,
                        real + ((size_t)1 << 32), real + ((size_t)1 << 48), real - ((size_t)1 << 32)};
    FOR_EACH(pointer, pointers) {
        char pattern[100];
        foreign = *pointer;
        context("pointer %td", pointer - pointers);
        snprintf(pattern, sizeof pattern, "free(%p): invalid pointer", foreign);
        check_stopped(free_foreign, pattern);
        check_stopped(realloc_foreign, INVALID("realloc"));
    }
}

#define CORRUPT(call) call "(" ADDRESS "): corrupt header"

MISUSE_ON(EVERY_TIER, underflow_by_one_byte, CORRUPT("free")) {
    victim[-1] = 'x';
    free_victim();
}

MISUSE_ON(EVERY_TIER, header_with_a_larger_size, CORRUPT("free")) {
    ((size_t *)victim)[-1] += chunk_size(size) * 2;
    free_victim();
}

MISUSE_ON(EVERY_TIER, header_with_other_flags, CORRUPT("free")) {
    ((size_t *)victim)[-1] ^= 3;
    free_victim();
}

MISUSE_ON(EVERY_TIER, header_zeroed, "free(" ADDRESS "): ") {
    ((size_t *)victim)[-1] = 0;
    free_victim();
}

MISUSE_ON(EVERY_TIER, realloc_after_a_trampled_header, CORRUPT("realloc")) {
    memset(victim - 8, 'x', 8);
    CHECK(realloc(victim, size + 1));
}

#define TRAMPLED "*@(corrupt header|corrupt boundary tag|write past the end of)"

static void overflow_then_free_all(size_t excess, int byte) {
    memset(victim, byte, malloc_usable_size(victim) + excess);
    free_victim();
    free_crowd();
}

MISUSE_ON(HEAP_TIERS, overflow_by_one_byte, TRAMPLED) {
    overflow_then_free_all(1, 'x');
}

MISUSE_ON(HEAP_TIERS, overflow_by_a_terminator, "") {
    overflow_then_free_all(1, 0);
}

MISUSE_ON(HEAP_TIERS, overflow_by_many_bytes, TRAMPLED) {
    overflow_then_free_all(40, 'x');
}

/* glibc notices these without waiting for a neighbour to be freed. */
MISUSE(overflow_seen_by_the_blocks_own_free, 3000, 100000, TRAMPLED) {
    memset(victim, 'x', size + 24);
    free_victim();
}

MISUSE_ON(CHUNK_TIER, trampled_boundary_tag, "*corrupt boundary tag") {
    memset(victim - 16, 'x', 8);
    free_victim();
    free_crowd();
}

static void reuse_freed_victim(const void *links) {
    free_victim();
    malloc_trim(0);
    memcpy(victim, links, 16);
    for (int i = 0; i < 100; i++)
        filled(size, 1);
}

MISUSE_ON(SHARED_EXTENT, bin_links_overwritten_with_text, "*corrupt bin link") {
    reuse_freed_victim("a string that is long enough");
}

MISUSE_ON(SHARED_EXTENT, bin_links_aimed_at_a_live_block, "*corrupt bin link") {
    reuse_freed_victim((void *[]){crowd[0], crowd[0]});
}

/* Runs keep no links in their blocks, so there is nothing to corrupt. */
CASE(writes_to_freed_small_blocks_steer_nothing, .ways = ON_KERF) {
    static _Alignas(16) char target[64];
    size = 48;
    allocate_victim(true);
    for (size_t i = COUNT(crowd) / 2; i < COUNT(crowd); i++) {
        free(OPAQUE(crowd[i]));
        for (size_t word = 0; word < size / sizeof(void *); word++)
            ((void **)crowd[i])[word] = target + 16;
    }
    free_pile(pile_up(MIB, size, size));
    CHECK(all_bytes_are(target, sizeof target, 0));
}

static void free_twice(void) {
    free_victim();
    free_victim();
}

CASE(message_gives_address_and_size, .ways = ON_KERF) {
    char pattern[100];
    size = 24;
    allocate_victim(true);
    snprintf(pattern, sizeof pattern, "free(%p): double free of a 24-byte block", (void *)victim);
    check_stopped(free_twice, pattern);
}

static void lock_stderr(void) {
    flockfile(stderr);
}

MISUSE_ON(HEAP_TIERS, report_needs_no_memory_stream_or_permission_to_continue, FREED("free")) {
    run_then_sleep(lock_stderr);
    pthread_cancel(pthread_self());
    setrlimit(RLIMIT_AS, &(struct rlimit){0, 0});
    free_twice();
}

static void allocate_like_a_crash_reporter(int signal_number __attribute__((unused))) {
    filled(size, 1);
    filled(40000, 1);
    filled(2 * MIB, 1);
}

MISUSE_ON(EVERY_TIER, abort_handler_may_allocate, FREED("free")) {
    signal(SIGABRT, allocate_like_a_crash_reporter);
    free_twice();
}

static void free_stack_without_stderr(void) {
    char local[32];
    close(STDERR_FILENO);
    free(OPAQUE(local));
}

CASE(aborts_with_nowhere_to_report, .ways = ON_KERF) {
    int status = capture(free_stack_without_stderr).status;
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}
