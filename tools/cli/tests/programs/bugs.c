// One heap bug in each case.
#include "cases.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <wchar.h>

static volatile char sink;
static char *volatile kept;

__attribute__((noinline)) static char *make(size_t size) {
  char *block = malloc(size);
  return hide(block);
}

__attribute__((noinline)) static char *drop(char *block) {
  char *same = hide(block);
  free(block);
  return hide(same);
}

static void churn(size_t count) {
  while (count--) free(hide(malloc(100)));
}

CASE(double_free) { free(drop(make(24))); }
CASE(double_free_much_later) {
  char *block = drop(make(7000));
  churn(100000);
  free(block);
}
CASE(realloc_freed) { free(realloc(drop(make(24)), 100)); }
CASE(free_interior) { free((kept = make(100000)) + 70000); }
CASE(free_global) { free(hide((void *)&kept)); }
CASE(free_wild) { free(hide((void *)-16)); }
CASE(free_with_wrong_size) {
  void (*free_sized)(void *, size_t) = dlsym(RTLD_DEFAULT, "free_sized");
  free_sized(make(24), 32);
}

CASE(write_one_past) {
  char *block = make(21);
  block[21] = 0;
  free(block);
}
CASE(write_past_and_keep) { (kept = make(21))[22] = 0; }
CASE(write_past_exactly) { (kept = make(32))[32] = 0; }
CASE(write_past_large) { (kept = make(3 << 20))[3 << 20] = 0; }
CASE(write_past_aligned) { (kept = hide(aligned_alloc(256, 256)))[256] = 0; }
CASE(write_past_empty) { (kept = make(0))[0] = 0; }
CASE(write_through_neighbours) {
  enum { COUNT = 2000 };
  static char *blocks[COUNT];
  for (int i = 0; i < COUNT; i++) blocks[i] = i == 1500 ? make(24) : hide(malloc(24));
  for (int i = 0; i < 300; i++) ((volatile char *)blocks[1500])[i] = 'x';
  for (int i = COUNT; i--;) free(blocks[i]);
}
CASE(write_past_grown) {
  size_t size = 100000;
  for (kept = make(size); size < 101000;) kept = realloc(kept, ++size);
  kept[size] = 0;
}
CASE(write_before) { (kept = make(24))[-16] = 0; }
CASE(read_past) { sink = (kept = make(32))[32]; }
CASE(read_freed) { sink = drop(make(24))[20]; }
CASE(write_freed) { drop(make(24))[20] = 0; }
CASE(write_freed_long_ago) {
  drop(make(24))[20] = 0;
  churn(100000);
}
CASE(write_after_realloc) {
  char *old = make(24);
  kept = realloc(hide(old), 25);
  old[0] = 0;
}
CASE(read_then_write_freed) {
  volatile char *block = drop(make(24));
  block[0] = block[0] + 1;
}
CASE(read_freed_after_heavy_use) {
  churn(300000);
  sink = drop(make(24))[0];
}
CASE(read_freed_late_in_a_loop) {
  for (int i = 0; i < 5000; i++) {
    char *block = drop(make(24));
    if (i == 3000) sink = block[0];
  }
}
CASE(repeated) {
  for (int i = 0; i < 5000; i++) drop(make(24))[0] = 0;
}

static char text[] = "twenty-one characters", room[200];
static volatile size_t too_long = 22;
CASE(by_memcpy) { memcpy(kept = make(21), text, too_long); }
CASE(by_memcpy_reading) { memcpy(room, kept = make(21), too_long); }
CASE(by_memcpy_from_freed) { memcpy(room, drop(make(40)), too_long); }
CASE(by_memmove) { memmove((kept = make(21)) - 1, text, too_long - 10); }
CASE(by_memset) { memset(kept = make(1000), 0, 979 + too_long); }
CASE(by_strcpy) { strcpy(kept = make(21), text); }
CASE(by_strncpy) { strncpy(kept = make(21), "", too_long); }
CASE(by_strcat) { strcat(strcpy(kept = make(22), "a"), text); }
CASE(by_strlen) { sink = strlen(memset(kept = make(32), 'x', 32)); }
CASE(by_wcscpy) { wcscpy((wchar_t *)(kept = make(12)), L"abc"); }
CASE(by_read) { sink = read(open("/dev/zero", O_RDONLY), kept = make(21), too_long); }
CASE(by_memcpy_chk) {
  void *(*checked)(void *, void *, size_t, size_t) = dlsym(RTLD_DEFAULT, "__memcpy_chk");
  checked(kept = make(21), text, 22, 21);
}

CASE(then_killed) { double_free(), raise(SIGKILL); }
CASE(then_crashed) { write_past_and_keep(), *(volatile char *)hide(NULL) = 0; }
CASE(then_aborted) { write_past_and_keep(), abort(); }
CASE(runaway) {
  for (volatile char *at = make(32);; at++) *at = 0;
}

static void *small_and_deaf(void *unused) {
  block_every_signal();
  read_freed();
  return unused;
}
CASE(in_a_thread_that_blocks_signals) {
  pthread_attr_t attributes;
  pthread_t thread;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, PTHREAD_STACK_MIN);
  REQUIRE(pthread_create(&thread, &attributes, small_and_deaf, NULL) == 0);
  pthread_join(thread, NULL);
}
CASE(under_own_handler) {
  signal(SIGSEGV, _exit);
  read_freed();
  puts("went on");
}
CASE(in_a_forked_child) {
  if (fork() == 0) double_free(), _exit(0);
  wait(NULL);
}
CASE(in_a_child_that_outlives) {
  if (fork() == 0) usleep(100000), double_free(), _exit(0);
}
CASE(after_exec_with_no_environment) {
  char *nothing[] = {NULL};
  execle(program, program, "double_free", "3", "4", "5", "6", "7", "8", "9", NULL, nothing);
}
CASE(by_the_shell_with_no_environment) {
  clearenv();
  REQUIRE(system("./bugs double_free") == 0 && getenv("LD_PRELOAD") == NULL);
}
CASE(then_exec) { write_past_and_keep(), execlp("true", "true", NULL); }
CASE(size_of_freed) { sink = malloc_usable_size(drop(make(24))); }
CASE(after_closing_every_descriptor) {
  for (int descriptor = 3; descriptor < 1024; descriptor++) close(descriptor);
  double_free();
}

// As on a kernel from before 6.13.
CASE(without_guard_markers) {
  struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ, SYS_madvise, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JGE, 102, 0, 1),
      BPF_STMT(BPF_RET, SECCOMP_RET_ERRNO | EINVAL),
      BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW),
  };
  struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
  REQUIRE(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  REQUIRE(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
  execl(program, program, "crowded", NULL);
}
CASE(crowded) {
  static char *many[40000];
  for (int i = 0; i < 40000; i++) REQUIRE(many[i] = malloc(16));
  for (int i = 0; i < 40000; i++) free(many[i]);
  read_freed();
  read_past();
}

CASE(in_an_unloaded_library) {
  void *library = dlopen("./plugin_with_a_bug", RTLD_NOW);
  REQUIRE(library);
  char *(*dangling)(void) = dlsym(library, "dangling");
  char *block = dangling();
  dlclose(library);
  sink = block[0];
}

CASE(careless_realloc) {
  char *block = make(10);
  block = realloc(block, 20);
  free(block);
}
