/* fork at awkward moments, and with handlers that allocate. */
#include "test.h"

#include <spawn.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>

static void use_inherited_heap(void) {
    free_busy_threads_blocks();
    use_heap();
    malloc_trim(0);
    COMPARE(mallinfo2().arena, >, 0);
}

static void use_inherited_heap_with_threads(void) {
    use_inherited_heap();
    run_in_threads(3, use_heap);
    run_in_child(use_heap);
}

static void fork_repeatedly(void) {
    for (int round = 0; round < 25; round++)
        run_in_child(use_inherited_heap);
}

#define QEMU_FORK "qemu cannot start threads in the child of a threaded program"

CASE(while_threads_allocate, .not_emulated = QEMU_FORK) {
    start_busy_threads(3);
    for (int round = 0; round < 25; round++)
        run_in_child(use_inherited_heap_with_threads);
}

CASE(from_several_threads_at_once) {
    start_busy_threads(1);
    run_in_threads(3, fork_repeatedly);
}

static void *inspect_forever(void *unused) {
    while (mallinfo2().arena) {
        run_in_thread(use_heap);
        malloc_trim(0);
    }
    return unused;
}

CASE(while_threads_start_end_and_trim) {
    filled(100, 1); /* the heap is never empty */
    use_heap();
    start_thread(inspect_forever, NULL);
    fork_repeatedly();
}

static ssize_t fork_on_first_write(void *written, const char *bytes, size_t size) {
    (void)bytes;
    if (!*(bool *)written) {
        *(bool *)written = true;
        fork_repeatedly();
    }
    return size;
}

/* exit flushes streams last, when glibc has dropped the handlers that came from pthread_atfork. */
CASE(after_every_destructor, .not_musl = "musl deadlocks: exit keeps a lock that fork takes") {
    static bool written;
    start_thread(inspect_forever, NULL);
    start_busy_threads(2);
    fputc('x', fopencookie(&written, "w", (cookie_io_functions_t){.write = fork_on_first_write}));
    exit(0);
}

static int handler_calls;

static void allocating_handler(void) {
    use_heap();
    free(malloc(40 * MIB));
    handler_calls++;
}

static void register_allocating_handlers(void) {
    pthread_atfork(allocating_handler, allocating_handler, allocating_handler);
}

static void check_four_handlers_ran(void) {
    COMPARE(handler_calls, ==, 4);
}

static void fork_through_handlers(void) {
    handler_calls = 0;
    run_in_child(check_four_handlers_ran);
    check_four_handlers_ran();
}

CASE(handlers_allocate, .early = register_allocating_handlers) {
    register_allocating_handlers();
    fork_through_handlers();
    start_busy_threads(1);
    run_in_thread(fork_through_handlers);
}

static void await_success(pid_t child) {
    int status;
    CHECK(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

static volatile sig_atomic_t forks_from_handler;

static void arm_timer(void) {
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value.tv_usec = 300}, NULL);
}

static void fork_in_handler(int signal_number __attribute__((unused))) {
    pid_t child = fork();
    if (child == 0)
        _exit(0);
    await_success(child);
    if (++forks_from_handler < 150)
        arm_timer();
}

/* Crash reporters and shells do this. glibc allows it as long as there is one thread. */
CASE(from_a_signal_handler_inside_malloc) {
    void *blocks[64] = {0};
    uint64_t seed = 1;
    signal(SIGALRM, fork_in_handler);
    arm_timer();
    for (size_t step = 0; forks_from_handler < 150; step++) {
        free(blocks[step % COUNT(blocks)]);
        blocks[step % COUNT(blocks)] = malloc(random_size(&seed, 20));
    }
}

CASE(spawning_shares_the_heap_safely, .not_emulated = "qemu turns vfork into fork") {
    start_busy_threads(2);
    for (int round = 0; round < 10; round++) {
        pid_t child;
        CHECK(posix_spawnp(&child, "true", NULL, NULL, (char *[]){"true", NULL}, (char *[]){NULL}) == 0);
        await_success(child);
        use_heap();
    }
}

static pid_t fork_by_system_call(void) {
    return syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0);
}

/* Sandboxes and container runtimes do this, which is safe on glibc with one thread. */
CASE(without_handlers) {
    struct pile *pile = pile_up(4 * MIB, 16, 20000);
    pid_t child = fork_by_system_call();
    if (child == 0) {
        thin_out(pile, 2);
        use_inherited_heap_with_threads();
        exit(0);
    }
    await_success(child);
    free_pile(pile);
}
