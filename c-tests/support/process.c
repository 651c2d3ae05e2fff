/* Child processes, seccomp, libraries and limits. Only load_library allocates. */
#include "support.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static pid_t watched_group;

static void kill_watched_group(int signal_number __attribute__((unused))) {
    kill(-watched_group, SIGKILL);
}

static void watch_group(pid_t leader, unsigned seconds) {
    static const int endings[] = {SIGALRM, SIGINT, SIGTERM};
    setpgid(leader, leader);
    watched_group = leader;
    FOR_EACH(ending, endings)
        signal(*ending, kill_watched_group);
    alarm(seconds);
    siginfo_t ended;
    waitid(P_PID, leader, &ended, WEXITED | WNOWAIT);
    alarm(0);
    kill_watched_group(0);
}

struct outcome capture_group(void (*body)(void), unsigned seconds) {
    int log = memfd_create("output", MFD_CLOEXEC);
    CHECK(log >= 0 && fcntl(log, F_SETFL, O_APPEND) == 0);
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        if (seconds)
            setpgid(0, 0);
        dup2(log, STDOUT_FILENO);
        dup2(log, STDERR_FILENO);
        body();
        _exit(0);
    }
    if (seconds)
        watch_group(child, seconds);
    struct outcome outcome;
    COMPARE(waitpid(child, &outcome.status, 0), ==, child);
    CHECK(write(log, "", 1) == 1);
    outcome.output = mmap(NULL, lseek(log, 0, SEEK_END), PROT_READ, MAP_PRIVATE, log, 0);
    CHECK(outcome.output != MAP_FAILED);
    close(log);
    return outcome;
}

struct outcome capture(void (*body)(void)) {
    return capture_group(body, 0);
}

void run_in_child(void (*body)(void)) {
    struct outcome child = capture(body);
    if (child.status != 0 || *child.output)
        fail("%sa child ended with wait status %#x", child.output, child.status);
}

int filter_system_calls(const int *calls, size_t count, unsigned listed, unsigned others) {
    struct sock_filter rules[64] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    struct sock_fprog filter = {1, rules};
    for (size_t i = 0; i < count; i++) {
        rules[filter.len++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, calls[i], 0, 1);
        rules[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, listed);
    }
    rules[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, others);
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    int flags = listed == SECCOMP_RET_USER_NOTIF ? SECCOMP_FILTER_FLAG_NEW_LISTENER : 0;
    int listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &filter);
    CHECK(listener >= 0);
    return listener;
}

void *load_library(const char *path, int flags) {
    void *library = dlopen(path, flags);
    if (!library)
        fail("%s", dlerror());
    return library;
}

void set_limit(int resource, size_t value) {
    if (setrlimit(resource, &(struct rlimit){value, value}) != 0)
        skip("the hard limit is too low");
}
