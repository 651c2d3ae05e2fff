// Runs that are easily given the wrong verdict.
#include "cases.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <spawn.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <ucontext.h>

static volatile long sink;
static char *volatile kept;

__attribute__((noinline)) static char *make(size_t size) { return hide(malloc(size)); }

__attribute__((noinline)) static char *drop(char *block) {
  char *same = hide(block);
  free(block);
  return hide(same);
}

static void free_twice(void) { free(drop(make(24))); }
__attribute__((noinline)) static void lose(size_t size) { kept = make(size), kept = NULL; }

static void in_child(void (*run)(void)) {
  struct rlimit no_core = {0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  if (fork() == 0) run(), _exit(0);
  wait(NULL);
}

// Getting the findings out.

static void drop_privileges(void) {
  closefrom(3);
  if (getuid() == 0) REQUIRE(setuid(65534) == 0);
}
CASE(after_setuid) { drop_privileges(), free_twice(); }
CASE(after_daemon) {
  closefrom(3);
  REQUIRE(daemon(0, 0) == 0);
  usleep(100000);
  free_twice();
}
CASE(clean_daemon) { REQUIRE(daemon(0, 0) == 0); }

static void refuse_files(void) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_openat, 1, 0),
      BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_write, 0, 1),
      BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
#ifdef SYS_open
      BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_open, 0, 1),
      BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EPERM),
#endif
      BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}
CASE(in_a_sandbox) { refuse_files(), free_twice(); }
CASE(damage_in_a_sandbox) { refuse_files(), (kept = make(21))[21] = 0; }
CASE(only_a_sandbox) { refuse_files(); }

static void get_killed(void) { raise(SIGKILL); }
static void leave_raw(void) { syscall(SYS_exit_group, 0); }
CASE(child_killed) { in_child(get_killed); }
CASE(child_leaves_raw) { in_child(leave_raw); }
CASE(child_stays) {
  if (fork() == 0) closefrom(0), usleep(500000), _exit(0);
}
CASE(leak_then_quick_exit) { lose(40), quick_exit(0); }
CASE(damage_then_fork_and_exec) {
  if (fork() == 0) (kept = make(21))[21] = 0, execlp("true", "true", NULL);
  wait(NULL);
}
CASE(failed_exec) {
  close(open("empty", O_CREAT | O_WRONLY, 0755));
  REQUIRE(execl("./empty", "empty", NULL) == -1);
}
CASE(spawned_and_left) {
  pid_t child;
  char *words[] = {(char *)program, "after_setuid", NULL};
  REQUIRE(posix_spawn(&child, program, NULL, NULL, words, environ) == 0);
}
CASE(sees_no_descriptor) {
  for (int descriptor = 900; descriptor < 1100; descriptor++) REQUIRE(fcntl(descriptor, F_GETFD) == -1);
}

// Death tests, and servers that are stopped.

static void follow_null(void) { kept = make(24), sink = *hide(NULL); }
static void follow_wild(void) { free(make(24)), kept = make(24), sink = *hide((void *)0x1234567812345678); }
static void ignore(int signal) { (void)signal; }
static void abort_past_a_handler(void) { signal(SIGABRT, ignore), abort(); }
static void write_to_nobody(void) {
  int ends[2];
  REQUIRE(pipe(ends) == 0 && close(ends[0]) == 0);
  sink = write(ends[1], "x", 1);
}
static void trap(void) { __builtin_trap(); }
CASE(death_tests) {
  in_child(abort), in_child(follow_null), in_child(follow_wild), in_child(abort_past_a_handler);
  in_child(write_to_nobody), in_child(trap);
}
CASE(aborts) { in_child(abort), in_child(abort_past_a_handler), in_child(write_to_nobody); }
CASE(damage_then_sigterm) { (kept = make(21))[21] = 0, raise(SIGTERM); }
CASE(leak_then_stopped_in_a_wait) {
  signal(SIGALRM, SIG_DFL);
  lose(40);
  ualarm(20000, 0);
  pause();
}
CASE(stopped_while_busy) {
  signal(SIGALRM, SIG_DFL);
  ualarm(20000, 0);
  for (;;) free(make(100));
}
CASE(handlers_look_like_its_own) {
  struct sigaction old, once = {.sa_handler = ignore, .sa_flags = SA_RESETHAND};
  REQUIRE(sigaction(SIGTERM, &once, &old) == 0 && old.sa_handler == SIG_DFL && !(old.sa_flags & (SA_SIGINFO | SA_ONSTACK)));
  REQUIRE(sigaction(SIGTERM, NULL, &old) == 0 && old.sa_handler == ignore && (old.sa_flags & SA_RESETHAND));
  raise(SIGTERM);
  REQUIRE(signal(SIGTERM, ignore) == SIG_DFL && signal(SIGTERM, SIG_IGN) == ignore);
  REQUIRE(signal(SIGTERM, SIG_DFL) == SIG_IGN && signal(SIGKILL, ignore) == SIG_ERR && sigaction(99, NULL, &old) == -1);
}

// Handlers that interrupt the allocator. Each ends its process with 0.

static char *cleaned[300];
static void (*ending)(void);
static void clean_up(void) {
  for (int i = 0; i < 300; i++) free(cleaned[i]);
}
static void on_alarm(int signal) { ignore(signal), ending(); }
static void by_exit(void) { exit(0); }
static void by_exec(void) { execlp("true", "true", NULL); }
static void by_fork(void) {
  if (fork()) wait(NULL);
  _exit(0);
}
CASE(ends_in_handlers) {
  static char *busy[100];
  void (*endings[])(void) = {by_exit, by_exec, by_fork};
  for (int round = 0; round < 30; round++) {
    int status;
    if (fork() == 0) {
      for (int i = 0; i < 300; i++) cleaned[i] = make(16 + i * 97);
      ending = endings[round % 3], atexit(clean_up), signal(SIGALRM, on_alarm), ualarm(2000 + 77 * round, 0);
      for (unsigned i = 0;; i++) free(busy[i % 100]), busy[i % 100] = make(16 + i * 7919 % (i % 5 ? 900 : 90000));
    }
    REQUIRE(wait(&status) > 0 && status == 0);
  }
}

// Junk and poison.

struct node {
  struct node *next;
  void (*act)(void);
  long value;
};
static void follow_junk(void) {
  struct node *node = (struct node *)(kept = make(sizeof *node));
  free(make(8));
  sink = node->next->value;
}
static void call_junk(void) { ((struct node *)(kept = make(24)))->act(), sink = 1; }
static void follow_poison(void) { sink = ((struct node *)drop(make(24)))->next->value; }
static void follow_red_zone(void) { sink = *((char **)(kept = make(24)))[3]; }
CASE(crash_on_junk) { in_child(follow_junk); }
CASE(call_through_junk) { in_child(call_junk); }
CASE(crash_on_poison) { in_child(follow_poison); }
CASE(crash_on_red_zone) { in_child(follow_red_zone); }
CASE(crash_on_junk_under_a_handler) { signal(SIGSEGV, _exit), signal(SIGBUS, _exit), follow_junk(); }
CASE(junk_written) { sink = write(open("/dev/null", O_WRONLY), strcpy(kept = make(24), "name"), 24); }
CASE(copied_junk_written) {
  _Alignas(8) char copy[24];
  sink = write(open("/dev/null", O_WRONLY), memcpy(copy, kept = make(24), 24), 24);
}
CASE(no_junk_written) {
  int nowhere = open("/dev/null", O_WRONLY), ends[2];
  REQUIRE(write(nowhere, memset(kept = make(64), 0xcd, 64), 64) == 64);
  REQUIRE(pwrite(nowhere, kept = realloc(kept, 8192), 8192, 0) == 8192);
  REQUIRE(pipe(ends) == 0 && write(ends[1], hide((void *)4096), 64) == -1 && errno == EFAULT);
}

// Guards.

CASE(read_in_padding) { sink = ((int *)(kept = hide(calloc(10, 4))))[10]; }
CASE(read_before) { sink = (kept = hide(calloc(1, 40)))[-1]; }
CASE(read_before_after_a_system_call) { kept = make(40), getppid(), sink = kept[-1]; }
CASE(kernel_meets_new_blocks) {
  int ends[2];
  REQUIRE(pipe(ends) == 0);
  for (int i = 0; i < 50; i++) {
    char *out = strcpy(make(6), "hello"), *in = make(6);
    REQUIRE(syscall(SYS_write, ends[1], out, 6) == 6);
    in = realloc(in, 7);
    REQUIRE(syscall(SYS_read, ends[0], in, 6) == 6 && strcmp(in, out) == 0);
    free(in), free(out);
    if (i == 20) in_child(failed_exec);
    if (i == 40) block_every_signal();
  }
}
CASE(received_past_a_guard) {
  char message[100] = {0};
  int ends[2];
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && send(ends[0], message, 100, 0) == 100);
  printf("%zd\n", recv(ends[1], kept = make(64), 100, 0));
}
CASE(list_walked_after_free) {
  struct node *head = NULL;
  for (int i = 0; i < 5; i++) {
    struct node *node = (struct node *)make(sizeof *node);
    node->next = head, head = node;
  }
  while (head) head = ((struct node *)drop((char *)head))->next;
}
CASE(read_after_many_frees) {
  char *old = drop(make(24));
  for (int i = 0; i < 20000; i++) free(make(48));
  sink = old[0];
}
CASE(write_after_many_frees) {
  char *old = drop(make(24));
  for (int i = 0; i < 60000; i++) free(make(64));
  old[0] = 0;
}
CASE(late_double_free) {
  for (int i = 0; i < 300000; i++) free(make(8));
  in_child(free_twice);
}
static char *use_and_drop(size_t size) { return drop(memset(make(size), 1, size)); }
CASE(large_blocks_in_turn) {
  for (size_t round = 0; round < 12; round++) {
    size_t size = (3 << 20) + round % 3 * 100000;
    char *zeros = calloc(1, size);
    REQUIRE(zeros[0] == 0 && memcmp(zeros, zeros + 1, size - 1) == 0);
    free(memset(zeros, 1, size));
  }
  char *advised = memset(make(3 << 20), 1, 3 << 20);
  REQUIRE(madvise((void *)((uintptr_t)(advised + (1 << 20)) & -65536), 65536, MADV_DONTFORK) == 0);
  free(advised);
  char *next = make(3 << 20);
  int status;
  if (fork() == 0) memset(next, 2, 3 << 20), _exit(0);
  REQUIRE(wait(&status) > 0 && status == 0);
  free(next);
}
CASE(read_of_a_large_block_whose_pages_moved) {
  use_and_drop(3 << 20);
  char *old = use_and_drop(3 << 20), *new = make(3 << 20);
  sink = old[2 << 20];
  free(new);
}
CASE(read_past_a_large_block_on_used_pages) {
  use_and_drop(7 << 19), use_and_drop(7 << 19);
  char *block = make(3 << 20);
  sink = block[3 << 20];
  free(block);
}
CASE(untouched_blocks) {
  static char *volatile blocks[4000];
  struct rusage usage;
  for (int i = 0; i < 4000; i++) blocks[i] = make(i % 2 ? 1 << 20 : 100000);
  REQUIRE(blocks[0] && getrusage(RUSAGE_SELF, &usage) == 0 && usage.ru_maxrss < 128 << 10);
}
static void *named(void *unused) {
  pthread_setname_np(pthread_self(), "worker-7");
  free_twice();
  return unused;
}
CASE(in_a_named_thread) { pthread_join(start(named, NULL), NULL); }

// Leaks.

static ucontext_t home, fiber;
__attribute__((noinline)) static void lose_deep_down(void) {
  char *volatile frame[64] = {make(40)};
  (void)frame;
}
static void lose_and_yield(void) {
  char *volatile held = make(8);
  lose_deep_down();
  swapcontext(&fiber, &home);
  (void)held;
}
static void run_fiber(void (*body)(void)) {
  getcontext(&fiber);
  fiber.uc_stack = (stack_t){.ss_sp = make(1 << 16), .ss_size = 1 << 16}, fiber.uc_link = &home;
  makecontext(&fiber, body, 0);
  swapcontext(&home, &fiber);
}
CASE(leak_in_a_suspended_fiber) { run_fiber(lose_and_yield); }
CASE(leak_in_an_ended_fiber) { run_fiber(lose_deep_down); }

enum { SIGNAL_STACK = 1 << 16 };
static void lose_in_handler(int signal) { (void)signal, lose_deep_down(); }
static void hold_and_exit(int signal) {
  char *volatile held = make(8);
  lose(40), scrub();
  exit(!held + signal - SIGUSR1);
}
static void handle_on(void *stack, void (*handler)(int)) {
  REQUIRE(sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = SIGNAL_STACK}, NULL) == 0);
  REQUIRE(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK}, NULL) == 0);
  raise(SIGUSR1);
}
static char static_stack[SIGNAL_STACK];
CASE(leak_on_a_static_signal_stack) { handle_on(static_stack, lose_in_handler); }
CASE(leak_on_an_allocated_signal_stack) { handle_on(make(SIGNAL_STACK), lose_in_handler); }
CASE(exits_on_a_signal_stack) { handle_on(static_stack, hold_and_exit); }
CASE(exits_on_an_allocated_signal_stack) { handle_on(make(SIGNAL_STACK), hold_and_exit); }

__attribute__((weak)) int __lsan_do_recoverable_leak_check(void);
__attribute__((weak)) void __lsan_do_leak_check(void), __lsan_ignore_object(const void *), __lsan_disable(void), __lsan_enable(void);
CASE(asks_for_leak_checks) {
  printf("%d", __lsan_do_recoverable_leak_check());
  __lsan_disable(), lose(1), __lsan_enable();
  __lsan_ignore_object(make(2)), scrub();
  printf("%d", __lsan_do_recoverable_leak_check());
  lose(40), scrub();
  printf("%d", __lsan_do_recoverable_leak_check());
}
CASE(asks_for_its_last_leak_check) { lose(40), scrub(), __lsan_do_leak_check(), puts("went on"); }
CASE(leaks_after_its_last_leak_check) { __lsan_do_leak_check(), lose(40); }

static void lose_in_large_frame(void) {
  char *volatile frame[4096];
  frame[0] = make(40), sink = frame[0] != NULL;
}
static void lose_then_exit(void) {
  char *volatile live = make(24);
  lose_in_large_frame(), exit(live == NULL);
}
static void run_on_stack(char *stack, size_t size) {
  static ucontext_t caller, coroutine;
  getcontext(&coroutine);
  coroutine.uc_stack = (stack_t){.ss_sp = stack, .ss_size = size};
  makecontext(&coroutine, lose_then_exit, 0);
  swapcontext(&caller, &coroutine);
}
CASE(exit_on_allocated_coroutine_stack) {
  char **task = calloc(1, 128 << 10);
  task[0] = make(24);
  run_on_stack((char *)&task[2], (128 << 10) - 16);
}
CASE(exit_on_static_coroutine_stack) {
  static char stack[128 << 10];
  run_on_stack(stack, sizeof stack);
}

static void *ignore_argument(void *argument) { return sink = argument != NULL, NULL; }
CASE(argument_of_an_unjoined_thread) { start(ignore_argument, make(24)), usleep(20000), scrub(); }
