/* fork needs a lock that another thread holds, and that thread uses the heap. */
#include "test.h"

#include <semaphore.h>
#include <stdatomic.h>

static pthread_mutex_t library_mutex = PTHREAD_MUTEX_INITIALIZER;
static sem_t lock_is_held, fork_has_begun;

static void lock_library(void) {
    sem_post(&fork_has_begun);
    pthread_mutex_lock(&library_mutex);
}

static void unlock_library(void) {
    pthread_mutex_unlock(&library_mutex);
}

static void register_library(void) {
    sem_init(&lock_is_held, 0, 0);
    sem_init(&fork_has_begun, 0, 0);
    pthread_atfork(lock_library, unlock_library, unlock_library);
}

static void *allocate_inside_library(void *unused) {
    pthread_mutex_lock(&library_mutex);
    sem_post(&lock_is_held);
    sem_wait(&fork_has_begun);
    use_heap();
    unlock_library();
    return unused;
}

static void fork_while_the_library_is_locked(void) {
    pthread_t holder = start_thread(allocate_inside_library, NULL);
    sem_wait(&lock_is_held);
    run_in_child(use_heap);
    join_thread(holder);
}

CASE(earliest_handler_waits_for_an_allocating_thread, .early = register_library) {
    fork_while_the_library_is_locked();
}

static bool constructor_registers;

static void leave_it_to_the_constructor(void) {
    constructor_registers = true;
}

__attribute__((constructor(101))) static void in_first_constructor(void) {
    if (constructor_registers)
        register_library();
}

CASE(constructors_handler_waits_for_an_allocating_thread, .early = leave_it_to_the_constructor) {
    fork_while_the_library_is_locked();
}

static void *allocate_holding_stream(void *stream) {
    flockfile(stream);
    sem_post(&lock_is_held);
    sem_wait(&fork_has_begun);
    usleep(50000); /* lets fork get past its handlers */
    use_heap();
    funlockfile(stream);
    return NULL;
}

static void *flush_every_stream(void *unused) {
    fflush(NULL);
    return unused;
}

static void use_streams(void) {
    CHECK(fclose(fopen("/dev/null", "w")) == 0 && fflush(NULL) == 0);
}

/* getline allocates under a stream's lock; fflush(NULL) waits for it under the lock that fork takes. */
CASE(with_stdio_locks_held) {
    register_library();
    pthread_t holder = start_thread(allocate_holding_stream, fopen("/dev/null", "w"));
    sem_wait(&lock_is_held);
    pthread_t flusher = start_thread(flush_every_stream, NULL);
    usleep(50000);
    run_in_child(use_streams);
    join_thread(holder);
    join_thread(flusher);
    run_in_thread(use_streams);
}

static void *open_a_file_inside_library(void *unused) {
    pthread_mutex_lock(&library_mutex);
    sem_post(&lock_is_held);
    sem_wait(&fork_has_begun);
    use_streams();
    unlock_library();
    return unused;
}

/* Before glibc 2.34 this handler runs after kerf's. */
CASE(earliest_handler_waits_for_a_thread_in_fopen, .ways = PRELOADED | SHARED | GLIBC, .early = register_library) {
    pthread_t holder = start_thread(open_a_file_inside_library, NULL);
    sem_wait(&lock_is_held);
    run_in_child(use_streams);
    join_thread(holder);
}

static void use_streams_in_a_thread(void) {
    run_in_thread(use_streams);
}

CASE(streams_work_in_the_childs_threads) {
    run_in_child(use_streams_in_a_thread);
    use_streams_in_a_thread();
}

/* Nothing in libkerf.a can run before the .preinit_array of an object that is linked before it. A
 * handler from there runs once the heap is closed, and so stands for the C library's own locks. */
#define AFTER_KERFS_HANDLER (ARCHIVE | STATIC)

static void *older[COUNT(TIER_SIZES)], *newer[COUNT(TIER_SIZES)];

static void *make_every_call_inside_library(void *unused) {
    for (size_t i = 0; i < COUNT(older); i++)
        older[i] = filled(TIER_SIZES[i], 1);
    pthread_mutex_lock(&library_mutex);
    sem_post(&lock_is_held);
    sem_wait(&fork_has_begun);
    for (size_t i = 0; i < COUNT(older); i++) {
        size_t size = TIER_SIZES[i];
        void *zeros = calloc(size, 1), *aligned = memalign(4096, size);
        CHECK(zeros && all_bytes_are(zeros, size, 0) && aligned && (uintptr_t)aligned % 4096 == 0);
        COMPARE(malloc_usable_size(zeros), >=, size);
        free(aligned);
        CHECK((older[i] = realloc(older[i], size + size / 2)) && all_bytes_are(older[i], size, 1));
        free(older[i]);
        CHECK((newer[i] = realloc(memset(zeros, 2, size), size + 100)));
    }
    unlock_library();
    return unused;
}

static void use_the_newer_blocks(void) {
    for (size_t i = 0; i < COUNT(newer); i++) {
        size_t size = TIER_SIZES[i];
        COMPARE(malloc_usable_size(newer[i]), >=, size + 100);
        CHECK((newer[i] = realloc(newer[i], size + 5000)) && all_bytes_are(newer[i], size, 2));
        free(newer[i]);
    }
    malloc_trim(0);
    COMPARE(kerf_stats().live, <, 64 * KIB);
}

CASE(blocks_from_during_a_fork_serve_both_processes, .ways = AFTER_KERFS_HANDLER, COUNTED, .early = register_library) {
    pthread_t holder = start_thread(make_every_call_inside_library, NULL);
    sem_wait(&lock_is_held);
    run_in_child(use_the_newer_blocks);
    join_thread(holder);
    use_the_newer_blocks();
    /* At least calloc and memalign, for each size that is not mapped anyway. */
    size_t arena_size_count = 0;
    FOR_EACH(size, TIER_SIZES)
        arena_size_count += *size < 128 * KIB;
    COMPARE(counter("fork_detours"), >=, 2 * arena_size_count);
}

static pthread_t pool[3];

static void *work_until_a_fork(void *unused) {
    use_heap();
    sem_post(&lock_is_held);
    sem_wait(&fork_has_begun);
    return unused;
}

static void shut_the_pool_down(void) {
    FOR_EACH(thread, pool)
        sem_post(&fork_has_begun);
    FOR_EACH(thread, pool)
        join_thread(*thread);
}

static void register_pool(void) {
    pthread_atfork(shut_the_pool_down, NULL, NULL);
}

/* As libraries of linear algebra do. */
CASE(handler_joins_its_threads, .early = register_pool) {
    sem_init(&lock_is_held, 0, 0);
    sem_init(&fork_has_begun, 0, 0);
    for (int round = 0; round < 3; round++) {
        FOR_EACH(thread, pool) {
            *thread = start_thread(work_until_a_fork, NULL);
            sem_wait(&lock_is_held);
        }
        run_in_child(use_heap);
    }
}

static atomic_bool has_counted;

static void *count_during_the_fork(void *unused) {
    sem_wait(&fork_has_begun);
    has_counted = mallinfo2().arena != 0;
    return unused;
}

static int count_block(const struct kerf_block *block __attribute__((unused)), void *count) {
    ++*(size_t *)count;
    return 0;
}

static void walk_and_expect_nobody_else(void) {
    size_t blocks = 0;
    CHECK(kerf_heap_walk(count_block, &blocks) == 0 && blocks > 0);
    sem_post(&fork_has_begun);
    usleep(100000);
    CHECK(!has_counted);
}

static void register_walker(void) {
    sem_init(&fork_has_begun, 0, 0);
    pthread_atfork(walk_and_expect_nobody_else, NULL, NULL);
}

/* A thread that got in would leave the child a lock that nobody opens. */
CASE(walk_in_a_handler_leaves_the_heap_frozen, .ways = AFTER_KERFS_HANDLER, .early = register_walker) {
    filled(100, 1);
    pthread_t other = start_thread(count_during_the_fork, NULL);
    run_in_child(use_heap);
    join_thread(other);
    CHECK(has_counted);
}

static void do_nothing(void) {
}

static void *register_handlers(void *unused) {
    pthread_mutex_lock(&library_mutex);
    sem_post(&lock_is_held);
    sem_wait(&fork_has_begun);
    for (int handler = 0; handler < 300; handler++)
        CHECK(pthread_atfork(do_nothing, NULL, NULL) == 0);
    unlock_library();
    return unused;
}

/* The list of handlers grows under a lock that fork takes again after each of them. */
CASE(beside_pthread_atfork, .ways = AFTER_KERFS_HANDLER, .early = register_library,
     .not_musl = "musl holds that lock throughout") {
    if (!glibc_at_least(36))
        skip("an older glibc holds that lock throughout");
    pthread_t other = start_thread(register_handlers, NULL);
    sem_wait(&lock_is_held);
    run_in_child(use_heap);
    join_thread(other);
}
