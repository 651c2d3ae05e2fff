/* Sandboxes allow what glibc's malloc needs, and nothing else. */
#include "test.h"

#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static void report_forbidden_call(int signal_number __attribute__((unused)), siginfo_t *info,
                                  void *registers __attribute__((unused))) {
    fail("system call %d is not allowed", info->si_syscall);
}

static void grow_shrink_and_trim(void) {
    for (int round = 0; round < 2; round++) {
        free_pile(pile_up(24 * MIB, 16, 30000));
        free(realloc(memalign(4 * MIB, 40 * MIB), 400 * MIB));
        free_busy_threads_blocks();
        malloc_trim(0);
        use_heap();
    }
}

static void work_with_memory_calls_only(void) {
    static const int allowed[] = {SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_brk, SYS_futex,
                                  SYS_clock_gettime, SYS_write, SYS_exit_group};
    sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = report_forbidden_call, .sa_flags = SA_SIGINFO}, NULL);
    filter_system_calls(allowed, COUNT(allowed), SECCOMP_RET_ALLOW, SECCOMP_RET_TRAP);
    grow_shrink_and_trim();
    exit(0);
}

CASE(only_memory_calls, .not_emulated = QEMU_SECCOMP) {
    use_heap();
    work_with_memory_calls_only();
}

CASE(only_memory_calls_from_the_first_malloc, .ways = ON_KERF, .not_emulated = QEMU_SECCOMP) {
    work_with_memory_calls_only();
}

CASE(only_memory_calls_in_a_new_thread, .ways = ON_KERF, .not_emulated = QEMU_SECCOMP) {
    run_in_threads(20, use_heap);
    start_busy_threads(2);
    run_in_thread(work_with_memory_calls_only);
}

static void refuse_optional_calls(void) {
    static const int refused[] = {SYS_madvise, SYS_mremap};
    filter_system_calls(refused, COUNT(refused), SECCOMP_RET_ERRNO | EPERM, SECCOMP_RET_ALLOW);
}

CASE(without_madvise_and_mremap, .before_exec = refuse_optional_calls, .not_emulated = QEMU_SECCOMP) {
    grow_shrink_and_trim();
}

#ifdef __x86_64__
/* Record-and-replay debuggers trap the cycle counter, which the precise clocks read too. */
CASE(without_the_cycle_counter) {
    CHECK(prctl(PR_SET_TSC, PR_TSC_SIGSEGV) == 0);
    grow_shrink_and_trim();
    if (glibc_at_least(30)) /* an older one reads the counter to start a thread */
        run_in_thread(use_heap);
}
#endif
