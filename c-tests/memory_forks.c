/* A forked child shares its parent's pages, keeps little of its own, and goes on returning memory. */
#include "test.h"

#include <fcntl.h>
#include <sched.h>

static long private_bytes(void) {
    return proc_number("/proc/self/smaps_rollup", "Private_Dirty:") * (long)KIB;
}

static struct pile *inherited;

static void overwrite_inherited_memory(void) {
    free_pile(inherited);
    malloc_trim(0);
    pile_up(16 * MIB, 100, 5000);
}

static void pile_up_inheritance(void) {
    inherited = pile_up(16 * MIB, 16, 300000);
}

CASE(child_reuses_a_vanished_threads_memory) {
    run_then_sleep(pile_up_inheritance);
    run_in_child(overwrite_inherited_memory);
    free_pile(inherited);
}

static void allocate_a_little(void) {
    long before = private_bytes();
    free_pile(pile_up(256 * KIB, 16, 2000));
    COMPARE(private_bytes() - before, <, 4 * MIB);
    COMPARE(before, <, 4 * MIB);
}

/* Pre-forking servers and snapshots rely on the child sharing nearly all of the parent's pages. */
CASE(child_copies_few_pages, .ways = ON_KERF, .not_emulated = QEMU_MEMORY) {
    thin_out(pile_up(64 * MIB, 16, 4000), 2);
    run_in_child(allocate_a_little);
}

static void serve_requests(void) {
    for (int request = 0; request < 20; request++)
        free_pile(pile_up(3 * MIB, 30, 100 << request % 8));
}

static void serve_and_measure(void) {
    serve_requests();
    COMPARE(private_bytes(), <, 10 * MIB);
}

static void serve_from_a_new_thread(void) {
    run_in_thread(serve_and_measure);
}

/* Each hole that a worker filled would cost it a whole page. */
static void load_and_collect(void) {
    for (size_t largest = 200; largest < 20000; largest *= 4) {
        struct pile *block = pile_up(24 * MIB, largest / 4, largest);
        for (size_t position = 0; block && block->next; block = block->next)
            if (++position % 12 == 0) {
                struct pile *garbage = block->next;
                block->next = garbage->next;
                free(garbage);
            }
    }
}

CASE(worker_leaves_its_parents_holes_alone, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    load_and_collect();
    run_in_child(serve_and_measure);
}

CASE(workers_thread_leaves_them_alone_too, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    load_and_collect();
    run_in_child(serve_from_a_new_thread);
}

static size_t most_kept;

static void run_one_query_and_wait(void) {
    long before = private_bytes();
    free_pile(pile_up(2 * MIB, 8 * KIB, 100 * KIB));
    free_pile(pile_up(MIB / 2, 30, 1000));
    free(filled(MIB, 1));
    COMPARE(private_bytes() - before, <, most_kept);
}

CASE(idle_worker_keeps_little, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    pile_up(3 * MIB, 30, 3000);
    most_kept = MIB + MIB / 4; /* Each size in its cache keeps a few pages of a run. */
    run_in_child(run_one_query_and_wait);
}

/* The parent has earned the right to keep much, which its workers have not. On glibc they keep 2.7 MiB. */
CASE(idle_worker_of_a_busy_parent_keeps_little, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    serve_requests();
    most_kept = 2 * MIB;
    run_in_child(run_one_query_and_wait);
}

/* The children of this process get a monotonic clock that is so far ahead of the machine's. */
static bool set_childrens_clock(long seconds) {
    enum { NEW_TIME_NAMESPACE = 0x80 };
    int offsets = unshare(NEW_TIME_NAMESPACE) == 0 ? open("/proc/self/timens_offsets", O_WRONLY) : -1;
    char line[40];
    return offsets >= 0 && write(offsets, line, snprintf(line, sizeof line, "monotonic %ld 0\n", seconds)) > 0;
}

static void make_gaps_and_wait(void) {
    thin_out(pile_up(32 * MIB, 20000, 60000), 2);
    COMPARE(settled_growth(24 * MIB), <=, 24 * MIB);
}

static void fork_into_the_past(void) {
    work_lightly(2);
    CHECK(set_childrens_clock(0));
    run_in_child(make_gaps_and_wait);
}

/* As when a process is restored from a checkpoint. */
CASE(clock_goes_back, .ways = PRELOADED, .not_emulated = "qemu has threads, and so cannot change its clock") {
    if (!set_childrens_clock(90000))
        skip("this user may not make a time namespace");
    run_in_child(fork_into_the_past);
}
