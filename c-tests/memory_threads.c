/* Memory follows the threads that run: those that sleep, take turns or have ended hold little. */
#include "test.h"

#include <fcntl.h>
#include <semaphore.h>

#define SPIKE (96 * MIB)

static void brief_spike(void) {
    free_pile(pile_up(16 * MIB, 32, 12000));
}

CASE(sleeping_threads_hold_little, .ways = ON_KERF, .not_emulated = QEMU_MEMORY) {
    for (int thread = 0; thread < 10; thread++)
        run_then_sleep(brief_spike);
    COMPARE(settled_growth(32 * MIB), <=, 32 * MIB);
}

static void hold_a_few_of_each_size(void) {
    for (size_t size = 16; size < 9000; size += size / 4)
        filled(size, 1);
}

CASE(quiet_threads_are_cheap, .not_emulated = QEMU_MEMORY) {
    for (int thread = 0; thread < 100; thread++)
        run_then_sleep(hold_a_few_of_each_size);
    COMPARE(resident_growth() / 100, <, 160 * KIB);
}

static struct pile *handed_over;

static void pile_up_for_another_thread(void) {
    handed_over = pile_up(SPIKE / 2, 64, 20000);
}

CASE(blocks_of_a_sleeping_thread_go_back, .ways = ON_KERF) {
    run_then_sleep(pile_up_for_another_thread);
    free_pile(handed_over);
    COMPARE(settled_growth(SPIKE / 8), <=, SPIKE / 8);
}

CASE(blocks_of_an_exited_thread_go_back, .ways = ON_KERF) {
    run_in_thread(pile_up_for_another_thread);
    thin_out(handed_over, 200);
    COMPARE(settled_growth(SPIKE / 8), <=, SPIKE / 8);
}

static pthread_barrier_t barrier;

static void *pile_up_together(void *size) {
    struct pile *pile = pile_up(12 * MIB, (size_t)size, (size_t)size);
    pthread_barrier_wait(&barrier);
    return pile;
}

static void check_holes_are_reused(size_t size) {
    pthread_t threads[6];
    struct pile *piles[COUNT(threads)];
    pthread_barrier_init(&barrier, NULL, COUNT(threads));
    FOR_EACH(thread, threads)
        *thread = start_thread(pile_up_together, (void *)size);
    for (size_t i = 0; i < COUNT(threads); i++)
        piles[i] = join_thread(threads[i]);
    FOR_EACH(pile, piles)
        thin_out(*pile, 4);
    pile_up(54 * MIB, size, size);
    COMPARE(settled_growth(96 * MIB), <=, 96 * MIB);
}

CASE(small_holes_of_exited_threads_are_reused, .ways = ON_KERF) {
    check_holes_are_reused(400);
}

CASE(medium_holes_of_exited_threads_are_reused, .ways = ON_KERF) {
    check_holes_are_reused(10000);
}

enum { BATCHES = 300, IN_FLIGHT = 8 };
static struct pile *queue[IN_FLIGHT];
static sem_t empty_places, full_places;

static void *produce(void *unused) {
    for (int batch = 0; batch < BATCHES; batch++) {
        sem_wait(&empty_places);
        queue[batch % IN_FLIGHT] = pile_up(MIB, 32, 256 << batch % 10);
        sem_post(&full_places);
    }
    return unused;
}

CASE(producer_and_consumer) {
    sem_init(&empty_places, 0, IN_FLIGHT);
    sem_init(&full_places, 0, 0);
    pthread_t producer = start_thread(produce, NULL);
    for (int batch = 0; batch < BATCHES; batch++) {
        sem_wait(&full_places);
        COMPARE(resident_growth(), <, 32 * MIB);
        free_pile(queue[batch % IN_FLIGHT]);
        sem_post(&empty_places);
    }
    join_thread(producer);
}

static pthread_barrier_t all_started;
static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static void work_in_turn(void) {
    free(filled(100, 1));
    pthread_barrier_wait(&all_started);
    pthread_mutex_lock(&turn);
    free_pile(pile_up(MIB, 16, 4000));
    pthread_mutex_unlock(&turn);
}

CASE(ended_threads_leave_their_memory_to_running_ones, .ways = ON_KERF) {
    pthread_barrier_init(&all_started, NULL, 150);
    run_in_threads(150, work_in_turn);
    COMPARE(resident_growth(), <, 100 * MIB);
}

enum { PARKED = 120 };

/* Enough rounds for a cache to grow deep in every size. */
static void serve_requests(void) {
    for (int request = 0; request < 12; request++)
        free_pile(pile_up(600 * KIB, 16, 300 << request % 8));
}

static void park_a_pool(void) {
    for (int thread = 0; thread < PARKED; thread++)
        run_then_sleep(serve_requests);
}

CASE(trim_empties_parked_threads_caches, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    park_a_pool();
    malloc_trim(0);
    COMPARE(resident_growth() / PARKED, <, 32 * KIB);
    COMPARE(kerf_stats().live / PARKED, <, 2 * KIB);
}

CASE(running_thread_empties_parked_threads_caches, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    park_a_pool();
    COMPARE(settled_growth(PARKED * 48 * KIB), <=, PARKED * 48 * KIB);
}

enum { WORKERS = 60 };

static _Atomic size_t most_held;

static void churn_buffers_and_wait(void) {
    free(malloc(1));
    pthread_barrier_wait(&all_started);
    for (unsigned round = 0, seed = 1; round < 6000; round++) {
        char *buffers[12];
        FOR_EACH(buffer, buffers) {
            size_t least = 4 * KIB << rand_r(&seed) % 4, size = least + rand_r(&seed) % least;
            *buffer = malloc(size);
            for (size_t at = 0; at < size; at += 4 * KIB)
                (*buffer)[at] = 1;
        }
        FOR_EACH(buffer, buffers)
            free(*buffer);
    }
    size_t held = kerf_stats().live;
    if (held > most_held)
        most_held = held;
    pthread_barrier_wait(&all_started);
}

/* What other threads have cached counts as live. Each uses a quarter of a mebibyte at a time. */
CASE(busy_crowd_caches_few_buffers, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    pthread_barrier_init(&all_started, NULL, WORKERS);
    run_in_threads(WORKERS, churn_buffers_and_wait);
    COMPARE(most_held, <, WORKERS * MIB);
}

enum { INTERPRETERS = 30, TURNS = 8, GARBAGE = 20 * MIB };

/* Whichever thread has the lock makes garbage, and collects everyone's when there is enough. */
static void interpret(void) {
    static struct pile *garbage[GARBAGE / MIB];
    static size_t piles;
    for (int round = 0; round < TURNS; round++) {
        pthread_barrier_wait(&all_started);
        pthread_mutex_lock(&turn);
        garbage[piles++] = pile_up(MIB, 24, 900);
        if (piles == COUNT(garbage))
            while (piles)
                thin_out(garbage[--piles], 80);
        pthread_mutex_unlock(&turn);
    }
}

CASE(threads_that_take_turns_share_an_arena, .ways = PRELOADED, COUNTED, .not_emulated = QEMU_MEMORY) {
    const size_t most_live = GARBAGE + INTERPRETERS * TURNS * MIB / 80;
    pthread_barrier_init(&all_started, NULL, INTERPRETERS);
    run_in_threads(INTERPRETERS, interpret);
    COMPARE(peak_growth(), <, most_live * 3 / 2);
    COMPARE(counter("arenas_made"), <=, 1);
}

static void live_at_once(void) {
    struct pile *pile = pile_up(6 * KIB, 16, 700);
    pthread_barrier_wait(&all_started);
    free_pile(pile);
}

static void let_a_crowd_come_and_go(size_t threads) {
    pthread_barrier_init(&all_started, NULL, threads);
    run_in_threads(threads, live_at_once);
    malloc_trim(0);
}

/* Stands in for time: how much memory that no file backs is read or written by `calls`. */
static long bytes_touched_by(void (*calls)(void)) {
    static char maps[4 * MIB];
    int control = open("/proc/self/clear_refs", O_WRONLY), file = open("/proc/self/smaps", O_RDONLY);
    if (control < 0 || write(control, "1", 1) != 1)
        skip("this kernel does not say which pages are touched");
    calls();
    size_t length = 0;
    for (ssize_t more; (more = read(file, maps + length, sizeof maps - 1 - length)) > 0;)
        length += more;
    maps[length] = 0;
    close(control);
    close(file);
    long touched = 0;
    for (char *area = maps; (area = strstr(area, " 00:00 0 \n")); area++)
        if (strtoul(strstr(area, "Size:") + strlen("Size:"), NULL, 10) * KIB < sizeof maps)
            touched += atol(strstr(area, "Referenced:") + strlen("Referenced:")) * KIB;
    return touched;
}

static void do_nothing(void) {
}

static void look_after_the_heap(void) {
    run_in_child(do_nothing);
    COMPARE(mallinfo2().hblks, ==, 0);
    malloc_trim(0);
}

CASE(ended_threads_cost_nothing, .ways = PRELOADED, .not_emulated = QEMU_MEMORY,
     .env = "GLIBC_TUNABLES=glibc.pthread.stack_cache_size=0") {
    enum { FEW = 40, MANY = 4000 };
    let_a_crowd_come_and_go(FEW);
    long touched = bytes_touched_by(look_after_the_heap), resident = resident_growth();
    COMPARE(touched, >, 0);
    let_a_crowd_come_and_go(MANY);
    COMPARE(resident_growth() - resident, <, MANY * 512);
    COMPARE(bytes_touched_by(look_after_the_heap) - touched, <, MANY * 64);
}

static void work_briefly_and_wait(void) {
    for (int round = 0; round < 12; round++)
        free_pile(pile_up(12 * KIB, 16, 700));
    pthread_barrier_wait(&all_started);
}

/* Caches are never unmapped, and each would leave a page table or a mapping for fork to copy. */
CASE(a_crowd_of_brief_threads_gets_few_caches, .ways = PRELOADED, .not_emulated = QEMU_MEMORY) {
    enum { MANY = 4000 };
    pthread_barrier_init(&all_started, NULL, MANY);
    run_in_threads(MANY, work_briefly_and_wait);
    malloc_trim(0);
    COMPARE(kerf_stats().mapped, <, 200 * MIB);
}
