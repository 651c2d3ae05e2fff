/* A program that wraps malloc to count calls, and wraps libc's own functions with code that
 * allocates, as tracers, fakeroot and libfaketime do. */
#include "test.h"

#include <dlfcn.h>
#include <semaphore.h>
#include <sys/syscall.h>
#include <time.h>

#define WRAPPABLE (PRELOADED | SHARED | GLIBC)

static _Atomic size_t mallocs, frees;
static bool wrappers_allocate;

/* Weak, so that the ways that link libkerf.a, and have no case here, still link. */
__attribute__((weak)) void *malloc(size_t size) {
    mallocs++;
    return __libc_malloc(size);
}

__attribute__((weak)) void free(void *block) {
    frees++;
    __libc_free(block);
}

static void allocate_in_wrapper(void) {
    if (wrappers_allocate)
        free(malloc(50000));
}

void *mmap(void *address, size_t length, int protection, int flags, int file, off_t offset) {
    allocate_in_wrapper();
    return (void *)syscall(SYS_mmap, address, length, protection, flags, file, offset);
}

int munmap(void *address, size_t length) {
    allocate_in_wrapper();
    return syscall(SYS_munmap, address, length);
}

int madvise(void *address, size_t length, int advice) {
    allocate_in_wrapper();
    return syscall(SYS_madvise, address, length, advice);
}

static bool time_runs_backwards;

int clock_gettime(clockid_t clock, struct timespec *now) {
    allocate_in_wrapper();
    int result = syscall(SYS_clock_gettime, clock, now);
    if (time_runs_backwards)
        now->tv_sec = now->tv_nsec = 0;
    return result;
}

static void spike(void) {
    free_pile(pile_up(24 * MIB, 16, 30000));
    use_heap();
    malloc_trim(0);
}

CASE(wrapper_sees_only_the_programs_calls, .ways = WRAPPABLE) {
    size_t earlier_mallocs = mallocs, earlier_frees = frees;
    FOR_EACH(size, TIER_SIZES) {
        free(realloc(malloc(*size), 3 * *size));
        free(calloc(1, *size));
    }
    COMPARE(mallocs - earlier_mallocs, ==, COUNT(TIER_SIZES));
    COMPARE(frees - earlier_frees, ==, 2 * COUNT(TIER_SIZES));
}

CASE(next_malloc_shares_the_heap, .ways = WRAPPABLE) {
    void *(*next_malloc)(size_t) = dlsym(RTLD_NEXT, "malloc");
    void (*libcs_free)(void *) = dlsym(dlopen(LIBC_SO, RTLD_NOW), "free");
    free(next_malloc(100));
    libcs_free(malloc(100));
}

CASE(wrapped_system_calls_allocate, .ways = WRAPPABLE) {
    wrappers_allocate = true;
    run_in_threads(2, spike);
    spike();
}

/* Half of the blocks stay, so only the passing of time returns the gaps. */
CASE(clock_jumps_back, .ways = PRELOADED | SHARED) {
    struct pile *pile = pile_up(32 * MIB, 20000, 60000);
    work_lightly(1);
    time_runs_backwards = true;
    work_lightly(3);
    thin_out(pile, 2);
    COMPARE(settled_growth(24 * MIB), <=, 24 * MIB);
}

static __thread int reallocs_until_a_fork;
static sem_t is_in_popen, fork_has_begun;

__attribute__((weak)) void *realloc(void *block, size_t size) {
    if (reallocs_until_a_fork && --reallocs_until_a_fork == 0) {
        sem_post(&is_in_popen);
        sem_wait(&fork_has_begun);
        usleep(50000); /* lets fork get past its handlers */
        use_heap();
    }
    return __libc_realloc(block, size);
}

/* popen lists the other pipes for its child to close, and with so many that list grows twice. */
static void *open_pipes(void *unused) {
    for (int pipes = 0; pipes < 12; pipes++)
        CHECK(popen("exit", "r"));
    reallocs_until_a_fork = 2;
    CHECK(popen("exit", "r"));
    COMPARE(reallocs_until_a_fork, ==, 0);
    return unused;
}

static void announce_fork(void) {
    sem_post(&fork_has_begun);
}

CASE(fork_while_popen_allocates, .ways = WRAPPABLE, .not_emulated = "qemu turns vfork into fork") {
    if (!glibc_at_least(39))
        skip("this C library's fork does not take popen's lock");
    sem_init(&is_in_popen, 0, 0);
    sem_init(&fork_has_begun, 0, 0);
    pthread_atfork(announce_fork, NULL, NULL);
    pthread_t other = start_thread(open_pipes, NULL);
    sem_wait(&is_in_popen);
    run_in_child(use_heap);
    join_thread(other);
}
