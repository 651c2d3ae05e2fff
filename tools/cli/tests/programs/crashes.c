// Crashes, and faults that a program recovers from.
#include "cases.h"

#include <setjmp.h>
#include <sys/resource.h>

static volatile long sink;

__attribute__((constructor)) static void limit_resources(void) {
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  setrlimit(RLIMIT_STACK, &(struct rlimit){1 << 20, 1 << 20});
}

CASE(null_read) { sink = *(volatile char *)hide((void *)8); }
CASE(wild_write) { *(volatile char *)hide((void *)0x12345678) = 1; }
CASE(non_canonical_read) { sink = *(volatile char *)hide((void *)0x1234567812345678); }
CASE(null_call) { ((void (*)(void))hide(NULL))(), sink = 1; }
CASE(null_string) { sink = strlen(hide(NULL)); }
CASE(trap) { __builtin_trap(); }
CASE(in_child) {
  if (fork() == 0) null_read(), _exit(0);
  wait(NULL);
}

static void exit_cleanly(int signal) { _exit(signal != SIGSEGV); }
static void raise_again(int number) { signal(number, SIG_DFL), raise(number); }
static void call_abort(int signal) { (void)signal, abort(); }
CASE(handler_exits) { signal(SIGSEGV, exit_cleanly), null_read(); }
CASE(handler_raises) { signal(SIGSEGV, raise_again), null_read(); }
CASE(handler_aborts) { signal(SIGSEGV, call_abort), null_read(); }

static sigjmp_buf recovery;
static void jump_back(int signal) { siglongjmp(recovery, signal); }
CASE(handler_recovers) {
  signal(SIGSEGV, jump_back);
  if (sigsetjmp(recovery, 1) == 0) null_read();
}

static volatile int allocates;
__attribute__((noinline)) static long recurse(long depth) {
  char name[16];
  if (allocates) strcpy(name, hide("name")), free(strdup(name));
  if (depth != sink - 1) sink += recurse(depth + 1);
  return depth;
}
static void *recurse_in_thread(void *unused) { return recurse(0), unused; }
CASE(recursion) { recurse(0); }
CASE(recursion_with_allocations) { allocates = 1, recurse(0); }
CASE(recursion_in_thread) { pthread_join(start(recurse_in_thread, NULL), NULL); }
CASE(recursion_under_plain_handler) { signal(SIGSEGV, exit_cleanly), recurse(0); }
CASE(large_frame) {
  volatile char array[2 << 20];
  array[sink] = 1, sink = array[sink];
}

CASE(sees_no_signal_stack) {
  static char memory[1 << 16];
  stack_t old, own = {.ss_sp = memory, .ss_size = sizeof memory};
  REQUIRE(sigaltstack(&own, &old) == 0 && old.ss_flags == SS_DISABLE);
  REQUIRE(sigaltstack(&old, &own) == 0 && own.ss_sp == memory);
  REQUIRE(sigaltstack(NULL, &old) == 0 && old.ss_flags == SS_DISABLE);
  recurse(0);
}

CASE(exhausts_data_limit) {
  setrlimit(RLIMIT_DATA, &(struct rlimit){64 << 20, 64 << 20});
  void **head = NULL, **block;
  while ((block = malloc(1000))) *block = head, head = block;
  while ((block = head)) head = *block, free(block);
}
