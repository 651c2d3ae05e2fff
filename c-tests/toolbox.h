/* What the toolbox's tests share. */
#include "test.h"

#include <sys/wait.h>

#pragma weak kerf_pool_create
#pragma weak kerf_pool_create_fixed
#pragma weak kerf_pool_alloc
#pragma weak kerf_pool_alloc_aligned
#pragma weak kerf_pool_free
#pragma weak kerf_pool_reset
#pragma weak kerf_pool_destroy
#pragma weak kerf_rc_alloc
#pragma weak kerf_rc_retain
#pragma weak kerf_rc_release
#pragma weak kerf_rc_count
#pragma weak kerf_rc_weak
#pragma weak kerf_rc_upgrade
#pragma weak kerf_rc_drop_weak
#pragma weak kerf_relocate

#define KERF_CASE(id, ...) CASE(id, .ways = ON_KERF, __VA_ARGS__)

/* Runs the statement in a child, which must abort with this call's name and this diagnosis. */
#define CHECK_STOPS(statement, call, diagnosis)                                                \
    do {                                                                                       \
        if (is_the_child_that_must_stop("kerf: " call "(0x+([0-9a-f])): " diagnosis "\n?(qemu: *)")) { \
            statement;                                                                         \
            _exit(0);                                                                          \
        }                                                                                      \
    } while (0)

static inline bool is_the_child_that_must_stop(const char *pattern) {
    int ends[2], status;
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0)
        return dup2(ends[1], STDERR_FILENO) >= 0;
    char output[400] = "";
    close(ends[1]);
    CHECK(waitpid(child, &status, 0) == child && read(ends[0], output, sizeof output - 1) >= 0);
    close(ends[0]);
    check_matches(output, pattern);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
    return false;
}
