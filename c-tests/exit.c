/* The end of a thread and of a process: the heap must outlive every handler and destructor. */
#include "test.h"

#include <limits.h>
#include <linux/seccomp.h>
#include <sys/syscall.h>

static struct pile *kept_for_the_end;

static void free_and_allocate(void) {
    free_pile(kept_for_the_end);
    kept_for_the_end = pile_up(MIB, 16, 20000);
    use_heap();
}

static void in_exit_handler(void) {
    free_and_allocate();
    say("handler");
}

static bool destructor_is_wanted;

__attribute__((destructor(101))) static void in_last_destructor(void) {
    if (destructor_is_wanted) {
        free_and_allocate();
        run_in_thread(free_and_allocate);
        say("destructor");
    }
}

/* libc flushes streams after all handlers and destructors, every library's included. */
static ssize_t in_final_flush(void *cookie __attribute__((unused)), const char *text, size_t length) {
    free_and_allocate();
    if (length > 0)
        say("%.*s", (int)length, text);
    return length;
}

CASE(after_main_returns, .prints = "handler\ndestructor\nflush\n") {
    fputs("flush", fopencookie(NULL, "w", (cookie_io_functions_t){.write = in_final_flush}));
    atexit(in_exit_handler);
    destructor_is_wanted = true;
    free_and_allocate();
}

static void linger(void) {
    use_heap();
    usleep(2000);
}

static void exit_among_busy_threads(void) {
    atexit(linger);
    start_busy_threads(2);
    exit(0);
}

CASE(while_threads_allocate) {
    for (int round = 0; round < 5; round++)
        run_in_child(exit_among_busy_threads);
}

static void exit_now(void) {
    free_and_allocate();
    exit(0);
}

CASE(from_another_thread, .prints = "handler\n") {
    atexit(in_exit_handler);
    free_and_allocate();
    run_in_thread(exit_now);
}

static void free_what_was_kept(void) {
    free_pile(kept_for_the_end);
    say("handler");
}

static void exit_on_signal(int signal_number __attribute__((unused))) {
    exit(0);
}

/* Undefined, but it is how many programs answer Ctrl-C. Here the signal comes as the heap grows. */
CASE(from_a_signal_handler_inside_malloc, .prints = "handler\n", .not_emulated = QEMU_SECCOMP) {
    static const int growth[] = {SYS_mmap, SYS_brk};
    kept_for_the_end = thin_out(pile_up(MIB, 500, 500), 2);
    atexit(free_what_was_kept);
    signal(SIGSYS, exit_on_signal);
    filter_system_calls(growth, COUNT(growth), SECCOMP_RET_TRAP, SECCOMP_RET_ALLOW);
    pile_up(64 * MIB, 500, 500);
    fail("the heap never grew");
}

static void *outlive(void *main_thread) {
    join_thread((pthread_t)main_thread);
    for (int round = 0; round < 4; round++)
        run_in_thread(free_and_allocate);
    malloc_trim(0);
    return NULL;
}

CASE(main_thread_leaves_first, .prints = "handler\n") {
    atexit(in_exit_handler);
    free_and_allocate();
    start_thread(outlive, (void *)pthread_self());
    pthread_exit(NULL);
}

static pthread_key_t key;
static int destructor_rounds;
static bool only_in_last_round;

static void destroy_and_set_again(void *value) {
    bool last = ++destructor_rounds % PTHREAD_DESTRUCTOR_ITERATIONS == 0;
    if (last || !only_in_last_round)
        free_pile(pile_up(32 * KIB, 16, 3000));
    if (!last)
        pthread_setspecific(key, value);
}

static void set_key(void) {
    if (!only_in_last_round)
        free(strdup(strerror(-1))); /* libc frees its own copy after the last key destructor */
    pthread_setspecific(key, &key);
}

static void run_threads_with_destructors(void) {
    run_in_thread(use_heap);
    pthread_key_create(&key, destroy_and_set_again);
    for (int thread = 0; thread < 1000; thread++)
        run_in_thread(set_key);
    COMPARE(destructor_rounds, ==, 1000 * PTHREAD_DESTRUCTOR_ITERATIONS);
    COMPARE(resident_growth(), <, 6 * MIB);
}

CASE(in_every_round_of_key_destructors, .not_emulated = QEMU_MEMORY) {
    run_threads_with_destructors();
}

CASE(first_call_in_the_last_round, .not_emulated = QEMU_MEMORY) {
    only_in_last_round = true;
    run_threads_with_destructors();
}
