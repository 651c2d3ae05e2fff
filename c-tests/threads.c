/* Threads that are very many, very small, cancelled or short of keys. */
#include "test.h"

#include <limits.h>
#include <stdatomic.h>
#include <ucontext.h>

enum { CROWD = 2000 };
static pthread_barrier_t barrier;

static void free_a_neighbours_block(void) {
    static void *blocks[CROWD];
    static atomic_size_t arrivals;
    static long memory, mappings;
    size_t self = arrivals++, neighbour = (self + 1) % CROWD;
    pthread_barrier_wait(&barrier);
    if (self == 0)
        memory = resident_growth(), mappings = mapping_count();
    pthread_barrier_wait(&barrier);
    blocks[self] = filled(300, self);
    pthread_barrier_wait(&barrier);
    if (self == 0) {
        COMPARE(resident_growth() - memory, <, CROWD * 48 * KIB);
        COMPARE(mapping_count() - mappings, <, CROWD / 4);
    }
    pthread_barrier_wait(&barrier);
    CHECK(all_bytes_are(blocks[neighbour], 300, neighbour));
    free(blocks[neighbour]);
}

CASE(thousands_at_once, .ways = ON_KERF) {
    pthread_barrier_init(&barrier, NULL, CROWD);
    run_in_threads(CROWD, free_a_neighbours_block);
}

static void leave_one_block(void) {
    free_pile(pile_up(16 * KIB, 16, 2000));
    filled(100, 1);
}

CASE(thousands_in_turn_each_leaving_a_block, .not_emulated = QEMU_MEMORY) {
    for (int round = 0; round < 500; round++)
        run_in_threads(4, leave_one_block);
    COMPARE(resident_growth(), <, 6 * MIB);
}

static void visit_slow_paths(void) {
    use_heap();
    free_pile(pile_up(8 * MIB, 16, 20000));
    free(realloc(valloc(10), 40 * MIB));
    malloc_trim(0);
    COMPARE(mallinfo2().hblks, ==, 0);
}

static void *use_half_the_stack(void *unused) {
    char own[5000];
    memset(OPAQUE(own), 1, sizeof own);
    visit_slow_paths();
    CHECK(all_bytes_are(own, sizeof own, 1));
    return unused;
}

/* musl's least is 2 KiB, so it gets what glibc's leaves to a thread's own use. */
CASE(smallest_stack) {
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, BUILT_FOR_GLIBC(17) ? (size_t)PTHREAD_STACK_MIN : 12 * KIB);
    COMPARE(pthread_create(&thread, &attributes, use_half_the_stack, NULL), ==, 0);
    join_thread(thread);
}

static ucontext_t coroutine, scheduler;
static int coroutine_steps;

static void allocate_between_switches(void) {
    for (;; coroutine_steps++) {
        struct pile *pile = pile_up(MIB, 16, 20000);
        swapcontext(&coroutine, &scheduler);
        free_pile(pile);
        visit_slow_paths();
    }
}

static void resume_coroutine(void) {
    swapcontext(&scheduler, &coroutine);
}

CASE(coroutine_with_a_small_stack_moves_between_threads, .not_musl = "musl has no makecontext") {
    enum { UNUSED = 64 * KIB, STACK = 8 * KIB };
    char *stack = filled(UNUSED + STACK, 0x55);
    getcontext(&coroutine);
    coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = UNUSED + STACK};
    makecontext(&coroutine, allocate_between_switches, 0);
    for (int round = 0; round < 4; round++)
        run_in_thread(resume_coroutine);
    COMPARE(coroutine_steps, ==, 3);
    CHECK(all_bytes_are(stack, UNUSED, 0x55));
}

static bool reached_the_end;

static void *allocate_while_cancelled(void *unused) {
    pthread_cancel(pthread_self());
    visit_slow_paths();
    for (int step = 0; step < 100000; step++)
        free(malloc(step));
    mallopt(M_TOP_PAD, 0);
    malloc_stats();
    reached_the_end = true;
    pthread_testcancel();
    return unused;
}

CASE(no_call_is_a_cancellation_point, .prints = "Arena 0:*") {
    CHECK(join_thread(start_thread(allocate_while_cancelled, NULL)) == PTHREAD_CANCELED);
    CHECK(reached_the_end);
    use_heap();
}

static void clean_up(void *pile) {
    free_pile(pile);
    use_heap();
}

static void *wait_for_cancellation(void *unused) {
    pthread_cleanup_push(clean_up, pile_up(MIB, 16, 5000));
    pause();
    pthread_cleanup_pop(false);
    return unused;
}

CASE(cancelled_threads_leave_nothing, .not_emulated = QEMU_MEMORY) {
    for (int round = 0; round < 60; round++) {
        pthread_t thread = start_thread(wait_for_cancellation, NULL);
        pthread_cancel(thread);
        CHECK(join_thread(thread) == PTHREAD_CANCELED);
    }
    COMPARE(settled_growth(20 * MIB), <=, 20 * MIB);
}

static void take_every_key(void) {
    pthread_key_t key;
    int taken = 0;
    while (pthread_key_create(&key, NULL) == 0)
        taken++;
    COMPARE(taken, >=, PTHREAD_KEYS_MAX - 1); /* kerf may have come first, and has one */
}

CASE(program_takes_every_key, .early = take_every_key, .not_emulated = QEMU_MEMORY) {
    for (int round = 0; round < 50; round++)
        run_in_threads(2, use_heap);
    COMPARE(settled_growth(20 * MIB), <=, 20 * MIB);
}

static pthread_mutex_t robust[2];

static void die_holding_mutexes(void) {
    pthread_mutex_lock(&robust[0]);
    use_heap();
    pthread_mutex_lock(&robust[1]);
}

/* The kernel walks one list of robust mutexes for each thread, whoever put them there. */
CASE(programs_robust_mutexes_still_work, .not_emulated = "qemu has no robust futexes") {
    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    for (int round = 0; round < 5; round++) {
        FOR_EACH(mutex, robust)
            pthread_mutex_init(mutex, &attributes);
        run_in_thread(die_holding_mutexes);
        FOR_EACH(mutex, robust) {
            COMPARE(pthread_mutex_trylock(mutex), ==, EOWNERDEAD);
            CHECK(pthread_mutex_consistent(mutex) == 0 && pthread_mutex_unlock(mutex) == 0);
        }
    }
}

static void *use_heap_on_own_stack(void *unused) {
    use_heap();
    return unused;
}

/* Once a thread has ended, nothing may point into its stack or its thread-local data. */
CASE(stacks_are_unmapped_after_their_threads) {
    for (int round = 0; round < 20; round++) {
        pthread_attr_t attributes;
        pthread_t thread;
        void *stack = mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        pthread_attr_init(&attributes);
        pthread_attr_setstack(&attributes, stack, MIB);
        COMPARE(pthread_create(&thread, &attributes, use_heap_on_own_stack, NULL), ==, 0);
        join_thread(thread);
        CHECK(mprotect(stack, MIB, PROT_NONE) == 0);
        malloc_trim(0);
        COMPARE(mallinfo2().hblks, ==, 0);
    }
}

static void ignore_signal(int signal_number __attribute__((unused))) {
}

static void *signal_forever(void *target) {
    while (pthread_kill((pthread_t)target, SIGUSR1) == 0)
        usleep(20);
    return NULL;
}

CASE(signals_interrupt_lock_waits, .env = "MALLOC_ARENA_MAX=1") {
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
    start_busy_threads(2);
    start_thread(signal_forever, (void *)pthread_self());
    for (int round = 0; round < 200; round++)
        use_heap();
}
