// Allocates known amounts from known places, in the way that argv[1] names.
#define _GNU_SOURCE
#include <errno.h>
#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/single_threaded.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static void *blocks[1 << 20];

static void temporaries(int count) {
  for (int i = 0; i < count; i++) free(malloc(100));
}

static void buffers(void) {
  for (int i = 0; i < 1000; i++) blocks[i] = calloc(4, 1000);
  for (int i = 0; i < 1000; i++) free(blocks[i]);
}

static void growing(void) {
  void *block = NULL;
  for (int size = 1000; size <= 10000; size += 1000) block = realloc(block, size);
  volatile size_t impossible = PTRDIFF_MAX;
  if (realloc(block, impossible) || malloc(impossible)) abort();
}

static void kept(void) {
  for (int i = 0; i < 10; i++) blocks[i] = aligned_alloc(64, 640);
}

static void *churn(void *unused) {
  temporaries(50000);
  return unused;
}

// Three sites with a strict period, which a sampler with a fixed stride would get wrong.
static void *small(void) { return malloc(24); }
static void *medium(void) { return malloc(232); }
static void *large(void) { return malloc(3840); }

static void periodic(void) {
  for (int i = 0; i < 16000; i++) {
    for (int j = 0; j < 32; j++) blocks[i * 41 + j] = small();
    for (int j = 32; j < 40; j++) blocks[i * 41 + j] = medium();
    blocks[i * 41 + 40] = large();
  }
}

// Five sites keep 100 KB each, among 1,300 times as much that is freed at once.
#define KEEPER(name, size) \
  static void *name(void) { return malloc(size); }
KEEPER(keep_a, 40) KEEPER(keep_b, 50) KEEPER(keep_c, 80) KEEPER(keep_d, 100) KEEPER(keep_e, 200)

static void among_temporaries(void) {
  void *(*keepers[])(void) = {keep_a, keep_b, keep_c, keep_d, keep_e};
  int periods[] = {4, 5, 8, 10, 20}, count = 0;
  for (int i = 0; i < 10000; i++) {
    for (int j = 0; j < 64; j++) free(malloc(1024));
    for (int j = 0; j < 5; j++)
      if (i % periods[j] == 0) blocks[count++] = keepers[j]();
  }
}

// Three highs of 8 MB, 150 ms apart. The middle one is 4 KB higher than the others.
static void highs(void) {
  for (int high = 0; high < 3; high++) {
    if (high) usleep(150000);
    for (int i = 0; i < 4; i++) blocks[i] = malloc(2000000 + (high == 1) * 1000);
    for (int i = 0; i < 4; i++) free(blocks[i]);
  }
}

// One block in 16 outlives its neighbours, which leaves one in every page. With malloc the two
// sites would get pages apart.
static void *survivor(void) { return memset(calloc(1, 200), 1, 200); }
static void *neighbour(void) { return memset(calloc(1, 200), 1, 200); }

static void fragment(void) {
  for (int i = 0; i < 160000; i++) blocks[i] = i % 16 ? neighbour() : survivor();
  for (int i = 0; i < 160000; i++)
    if (i % 16) free(blocks[i]);
}

static int read_zeros(void) {
  volatile char *zeros = calloc(256, 1 << 20);
  int sum = 0;
  for (size_t at = 0; at < 256 << 20; at += 4096) sum += zeros[at];
  return sum;
}

static void serve(void) {
  char line[16];
  while (write(1, "ready\n", 6) == 6 && read(0, line, sizeof line) > 0) kept();
}

static void in_child(char *program, char *then) {
  if (fork() == 0) {
    temporaries(7);
    if (then) execl(program, program, then, NULL);
    _exit(0);
  }
  wait(NULL);
}

// Nothing that the profiler does may show: no descriptor, no errno, and no thread in the way.
static int discreet(void) {
  errno = EDOM;
  buffers();
  if (errno != EDOM || !__libc_single_threaded) return 1;
  if (unshare(CLONE_THREAD) != 0 && errno == EINVAL) return 2;
  if (close_range(3, ~0U, 0) != 0 || chdir("/") != 0) return 3;
  kept();
  for (int i = 0; i < 20000; i++)
    if (dup(0) != 3 || close(3) != 0) return 4;
  pthread_exit(NULL);
}

static void *switch_users(void *unused) {
  for (int i = 0; i < 200; i++)
    if (seteuid(geteuid()) != 0) abort();
  return unused;
}

// Ends by dropping what privileges it has, and printing the identity of each of its threads.
static int identities(void) {
  pthread_t threads[2];
  for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, switch_users, NULL);
  for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
  if (getuid() == 0 && setuid(65534) != 0) return 1;
  glob_t tasks;
  if (glob("/proc/self/task/*/status", 0, NULL, &tasks) != 0) return 2;
  for (char **path = tasks.gl_pathv, line[256]; *path; path++)
    for (FILE *status = fopen(*path, "r"); status && fgets(line, sizeof line, status);)
      if (!strncmp(line, "Uid:", 4)) fputs(line, stdout);
  kept();
  return 0;
}

void hostile(void) __asm__("\"</script><img src=x onerror=alert(1)>; 7\033[2J\"");
void hostile(void) { blocks[0] = malloc(1234); }

int main(int count, char **arguments) {
  const char *way = count > 1 ? arguments[1] : "";
  pthread_t threads[4];
  if (!strcmp(way, "known")) {
    temporaries(5000);
    buffers();
    growing();
    kept();
  } else if (!strcmp(way, "threads")) {
    for (int i = 0; i < 4; i++) pthread_create(&threads[i], NULL, churn, NULL);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  } else if (!strcmp(way, "family")) {
    kept();
    in_child(arguments[0], NULL);
    in_child(arguments[0], "known");
  } else if (!strcmp(way, "retitled")) {
    for (char **variable = environ; *variable; variable++) memset(*variable, 0, strlen(*variable));
    in_child(arguments[0], NULL);
  } else if (!strcmp(way, "raw-exit")) {
    syscall(SYS_exit, 3);
  } else if (!strcmp(way, "killed")) {
    kept();
    raise(SIGKILL);
  } else if (!strcmp(way, "periodic")) {
    periodic();
  } else if (!strcmp(way, "among-temporaries")) {
    among_temporaries();
  } else if (!strcmp(way, "highs")) {
    temporaries(5000);
    highs();
  } else if (!strcmp(way, "fragment")) {
    fragment();
  } else if (!strcmp(way, "zeros")) {
    return read_zeros();
  } else if (!strcmp(way, "serve")) {
    serve();
  } else if (!strcmp(way, "discreet")) {
    return discreet();
  } else if (!strcmp(way, "identities")) {
    return identities();
  } else if (!strcmp(way, "hostile")) {
    hostile();
  }
  return 0;
}
