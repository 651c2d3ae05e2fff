/* Resource limits. */
#include "test.h"

#include <sys/resource.h>
#include <sys/sysinfo.h>

#define QEMU_LIMITS "qemu ignores a guest's memory limits"
#define LIMIT (128 * MIB)

static void limit_address_space(void) {
    set_limit(RLIMIT_AS, LIMIT);
}

static void limit_data(void) {
    set_limit(RLIMIT_DATA, LIMIT);
}

/* What one tier has freed, every other must be able to have. */
static void fill_the_limit_with_each_tier(void) {
    static const size_t ranges[][2] = {{16, 1000}, {MIB, 3 * MIB}, {9000, 100000}, {1000, 8000}, {140000, 400000}};
    FOR_EACH(range, ranges) {
        size_t bytes;
        context("blocks of %zu to %zu bytes", (*range)[0], (*range)[1]);
        free_pile(pile_up_until_refused((*range)[0], (*range)[1], &bytes));
        COMPARE(bytes, >=, LIMIT / 10 * 7);
    }
    CHECK(malloc(LIMIT / 10 * 7));
}

CASE(address_space, .ways = ON_KERF, .before_exec = limit_address_space, .not_emulated = QEMU_LIMITS) {
    fill_the_limit_with_each_tier();
}

CASE(data_size, .before_exec = limit_data, .not_emulated = QEMU_LIMITS) {
    fill_the_limit_with_each_tier();
}

static void limit_address_space_tightly(void) {
    /* An old glibc is four libraries, each with a gap of 2 MiB. */
    set_limit(RLIMIT_AS, (glibc_at_least(34) ? 16 : 24) * MIB);
}

CASE(tiny_address_space, .before_exec = limit_address_space_tightly, .not_emulated = QEMU_LIMITS) {
    use_heap();
    pile_up(6 * MIB, 16, 20000);
}

static pthread_barrier_t barrier;

static void hold_two_mebibytes(void) {
    struct pile *pile = pile_up(2 * MIB, 100, 20000);
    pthread_barrier_wait(&barrier);
    free_pile(pile);
}

CASE(threads_share_the_limit, .ways = ON_KERF, .before_exec = limit_address_space, .not_emulated = QEMU_LIMITS) {
    pthread_barrier_init(&barrier, NULL, 32);
    run_in_threads(32, hold_two_mebibytes);
}

static void spike(void) {
    free_pile(pile_up(LIMIT / 2, 16, 20000));
}

CASE(sleeping_threads_give_way, .ways = ON_KERF, .before_exec = limit_address_space, .not_emulated = QEMU_LIMITS) {
    for (int thread = 0; thread < 4; thread++)
        run_then_sleep(spike);
    CHECK(malloc(LIMIT / 10 * 7));
}

/* Files, stacks and libraries need address space too, and malloc is not there to see them refused. */
static void check_program_can_map_what_it_freed(size_t smallest, size_t largest, bool trim) {
    free_pile(pile_up(LIMIT / 8 * 5, smallest, largest));
    if (trim)
        malloc_trim(0);
    CHECK(mmap(NULL, LIMIT / 8 * 5, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}

CASE(program_maps_after_freeing_mapped_blocks, .before_exec = limit_address_space, .not_emulated = QEMU_LIMITS) {
    check_program_can_map_what_it_freed(MIB, 3 * MIB, false);
}

CASE(program_maps_after_trimming, .before_exec = limit_address_space, .not_emulated = QEMU_LIMITS) {
    check_program_can_map_what_it_freed(2000, 300000, true);
}

/* Two copies would not fit. */
CASE(realloc_near_the_limit, .before_exec = limit_address_space, .not_emulated = QEMU_LIMITS) {
    void *block = filled(70 * MIB, 3);
    CHECK_REFUSED(realloc(OPAQUE(block), LIMIT), ENOMEM);
    block = realloc(block, 100 * MIB);
    CHECK(block && all_bytes_are(block, 70 * MIB, 3));
}

static struct pile *everything;

static void *first_call_without_memory(void *unused) {
    pthread_barrier_wait(&barrier);
    errno = 0;
    void *block = malloc(5000);
    CHECK(block || errno == ENOMEM);
    free(block);
    free_pile(everything);
    use_heap();
    return unused;
}

CASE(life_goes_on_when_memory_is_gone, .ways = ON_KERF, .before_exec = limit_address_space, .not_emulated = QEMU_LIMITS) {
    size_t bytes;
    void *shrinking[] = {filled(5000, 1), filled(100000, 1), filled(4 * MIB, 1)};
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_t late = start_thread(first_call_without_memory, NULL);
    everything = pile_up_until_refused(3000, 3000, &bytes);
    /* Programs take it for granted that shrinking cannot fail. */
    FOR_EACH(block, shrinking) {
        for (size_t size = 2048; size >= 16; size /= 2)
            pile_up_until_refused(size, size, &bytes);
        CHECK((*block = realloc(*block, 40)) && all_bytes_are(*block, 40, 1));
    }
    pile_up_until_refused(16, 16, &bytes);
    pthread_barrier_wait(&barrier);
    join_thread(late);
}

static void unlimit_stack(void) {
    set_limit(RLIMIT_STACK, RLIM_INFINITY);
}

/* The kernel then lays mappings out from the bottom up. */
CASE(unlimited_stack, .before_exec = unlimit_stack) {
    free_pile(pile_up(32 * MIB, 16, 3 * MIB));
    run_in_threads(2, use_heap);
}

CASE(no_descriptors_left) {
    set_limit(RLIMIT_NOFILE, 0);
    run_in_threads(12, use_heap);
    free_pile(pile_up(16 * MIB, 16, 20000));
    malloc_trim(0);
}

CASE(holes_in_the_heap_cost_no_mappings, .ways = ON_KERF) {
    static const size_t sizes[] = {150 * KIB, 300 * KIB, MIB};
    static void *blocks[3000];
    free(malloc(2 * MIB)); /* raises the mmap threshold */
    long before = mapping_count();
    FOR_EACH(size, sizes) {
        FOR_EACH(block, blocks)
            CHECK((*block = malloc(*size)));
        for (size_t i = 0; i < COUNT(blocks); i += 2)
            free(blocks[i]);
        malloc_trim(0);
        context("blocks of %zu bytes", *size);
        COMPARE(mapping_count() - before, <, 300);
        for (size_t i = 1; i < COUNT(blocks); i += 2)
            free(blocks[i]);
    }
}

static void check_refusal_costs_no_mappings(size_t size) {
    static void *blocks[5000];
    FOR_EACH(block, blocks)
        CHECK((*block = malloc(140 * KIB)));
    for (size_t i = 0; i < COUNT(blocks); i += 2)
        free(blocks[i]);
    long before = mapping_count();
    if (malloc(size))
        skip("this kernel refuses nothing");
    COMPARE(mapping_count() - before, <, 20);
}

CASE(absurd_request_costs_no_mappings) {
    check_refusal_costs_no_mappings((size_t)3 << 45);
}

/* The kernel refuses any one mapping that is larger than its memory, however much is unmapped. */
CASE(request_beyond_the_machine_costs_no_mappings, .ways = PRELOADED | GLIBC) {
    struct sysinfo machine;
    CHECK(sysinfo(&machine) == 0);
    if (proc_number("/proc/sys/vm/overcommit_memory", "") != 0)
        skip("this kernel counts memory in another way");
    check_refusal_costs_no_mappings((machine.totalram + machine.totalswap) * machine.mem_unit + 50 * MIB);
}

static void check_program_can_map_between_survivors(size_t size) {
    enum { HELD = LIMIT / 4 * 3 };
    thin_out(pile_up(HELD, size, size), 5);
    CHECK(mmap(NULL, LIMIT / 2, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED);
}

CASE(program_maps_after_freeing_most_large_blocks, .before_exec = limit_address_space, .not_emulated = QEMU_LIMITS) {
    check_program_can_map_between_survivors(3 * MIB);
}

CASE(program_maps_after_freeing_most_mapped_blocks, .before_exec = limit_address_space, .not_emulated = QEMU_LIMITS) {
    check_program_can_map_between_survivors(400 * KIB);
}
