// Programs that leak, and check that what they can still reach is left alone.
#include "cases.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/select.h>
#include <threads.h>
#include <time.h>

enum { SIZE = 200, MIB = 1 << 20 };

static volatile int is_done;
static pthread_barrier_t ready;

__attribute__((noinline)) static char *make(void) { return memset(malloc(SIZE), 'k', SIZE); }

static void verify(const char *block) {
  for (int i = 0; i < SIZE; i++) REQUIRE(block[i] == 'k');
}

// Reuses, and so overwrites, any block that has been collected by mistake.
static void leak(size_t mib) {
  for (size_t i = 0; i < mib * MIB / SIZE; i++) hide(memset(malloc(SIZE), 'x', SIZE));
}

static void require_small(void) {
  struct rusage usage;
  getrusage(RUSAGE_SELF, &usage);
  REQUIRE(usage.ru_maxrss < 100 << 10);
}

CASE(every_root) {
  static char *volatile global, *volatile interior, *volatile past_the_end;
  static __thread char *volatile local;
  char **mapped = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char **volatile parent = malloc(MIB);
  global = make(), local = make(), *mapped = make(), parent[MIB / 16] = make();
  interior = make() + 77, past_the_end = make() + SIZE;
  stack_t signal_stack = {.ss_sp = malloc(MIB), .ss_size = MIB};
  memset(signal_stack.ss_sp, 'k', SIZE);
  sigaltstack(&signal_stack, NULL), signal_stack.ss_sp = NULL;
  scrub();
  leak(300);
  verify(global), verify(local), verify(*mapped), verify(parent[MIB / 16]);
  verify(interior - 77), verify(past_the_end - SIZE);
  sigaltstack(NULL, &signal_stack), verify(signal_stack.ss_sp);
  free(global), free(parent);
  require_small();
}

static void *hold(void *unused) {
  static __thread char *volatile local;
  char *volatile on_stack = make();
  local = make();
  char *in_register = make();
  scrub();
  block_every_signal();
  pthread_barrier_wait(&ready);
  while (!is_done) in_register = hide(in_register);
  verify(on_stack), verify(local), verify(in_register);
  return unused;
}
CASE(other_threads) {
  pthread_barrier_init(&ready, NULL, 2);
  pthread_t holder = start(hold, NULL);
  pthread_barrier_wait(&ready);
  leak(300);
  is_done = 1;
  pthread_join(holder, NULL);
  REQUIRE(setuid(getuid()) == 0);
  require_small();
}

static void *mix(void *seed) {
  enum { PLACES = 64 };
  unsigned state = (uintptr_t)seed;
  char *blocks[PLACES];
  for (int i = 0; i < PLACES; i++) blocks[i] = make();
  for (int step = 0; step < 4000; step++) {
    char **block = &blocks[rand_r(&state) % PLACES];
    size_t size = SIZE + rand_r(&state) % (1 << rand_r(&state) % 20);
    verify(*block);
    if (step % 4 == 0) free(*block);
    *block = step % 2 ? realloc(*block, size) : memset(memalign(16 << step % 5, size), 'k', SIZE);
    if (step % 1000 == 0) malloc_trim(0);
  }
  return NULL;
}
CASE(threads_come_and_go_and_fork) {
  for (uintptr_t round = 0; round < 4; round++) {
    pthread_t threads[4];
    for (uintptr_t i = 0; i < 4; i++) threads[i] = start(mix, (void *)(4 * round + i));
    if (fork() == 0) mix(NULL), exit(0);
    int status;
    REQUIRE(wait(&status) > 0 && status == 0);
    for (int i = 0; i < 4; i++) pthread_join(threads[i], NULL);
  }
}

static void *leak_until_done(void *unused) {
  block_every_signal();
  while (!is_done) leak(1);
  return unused;
}
static long milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000 + now.tv_nsec / 1000000;
}
static void ignore(int signal) { (void)signal; }
CASE(waits_are_not_cut_short) {
  pthread_t leaker = start(leak_until_done, NULL);
  long began = milliseconds();
  REQUIRE(usleep(100000) == 0);
  REQUIRE(nanosleep(&(struct timespec){0, 100000000}, NULL) == 0);
  REQUIRE(thrd_sleep(&(struct timespec){0, 100000000}, NULL) == 0);
  REQUIRE(poll(NULL, 0, 100) == 0);
  REQUIRE(select(0, NULL, NULL, NULL, &(struct timeval){0, 100000}) == 0);
  REQUIRE(milliseconds() - began >= 500);
  signal(SIGALRM, ignore);
  ualarm(100000, 100000);
  REQUIRE(poll(NULL, 0, -1) == -1 && errno == EINTR);
  is_done = 1;
  pthread_join(leaker, NULL);
}

CASE(handlers_change_meanwhile) {
  pthread_t leaker = start(leak_until_done, NULL);
  for (int i = 0; i < 50000; i++) REQUIRE(signal(SIGUSR1, ignore) != SIG_ERR);
  is_done = 1;
  pthread_join(leaker, NULL);
}

static char *flip(const char *pointer) { return hide((char *)~(uintptr_t)pointer); }

// Each is held by a disguised pointer, and holds a block from the very site that leaks.
CASE(hidden_beside_a_leak) {
  enum { COUNT = 3000, EVERY = 500 };
  static char *hidden[COUNT];
  for (int i = 0; i < COUNT * EVERY; i++) {
    char *block = memset(malloc(SIZE), i % EVERY ? 'x' : 'k', SIZE);
    if (i % EVERY) continue;
    char **holder = malloc(SIZE);
    *holder = block, hidden[i / EVERY] = flip((char *)holder);
  }
  for (int i = 0; i < COUNT; i++) verify(*(char **)flip(hidden[i]));
  require_small();
}

// Far more than is tolerated, but the program frees some of them.
CASE(hidden_and_growing) {
  enum { COUNT = 600000 };
  static char *hidden[COUNT];
  for (int i = 0; i < COUNT; i++) {
    hidden[i] = flip(make());
    if (i % 200 == 0) free(flip(hidden[i / 2]));
  }
  for (int i = 0; i < COUNT; i++)
    if (i % 100) verify(flip(hidden[i])), free(flip(hidden[i]));
}

CASE(held_by_epoll) {
  enum { COUNT = 100, EVERY = 15000 };
  int epoll = epoll_create1(0), ends[2];
  REQUIRE(pipe(ends) == 0);
  for (int i = 0; i < COUNT * EVERY; i++) {
    char *block = memset(malloc(SIZE), i % EVERY ? 'x' : 'k', SIZE);
    if (i % EVERY) continue;
    struct epoll_event event = {.events = EPOLLOUT, .data.ptr = block};
    REQUIRE(epoll_ctl(epoll, EPOLL_CTL_ADD, dup(ends[1]), &event) == 0);
  }
  struct epoll_event events[COUNT];
  REQUIRE(epoll_wait(epoll, events, COUNT, 0) == COUNT);
  for (int i = 0; i < COUNT; i++) verify(events[i].data.ptr);
  require_small();
}

CASE(small_leaks_that_hold_large_ones) {
  for (int i = 0; i < 5000; i++) {
    char **inner = malloc(sizeof *inner);
    *inner = memset(malloc(65536), 'x', 65536);
    *(char ***)hide(malloc(sizeof inner)) = inner;
  }
  require_small();
}

CASE(protected_garbage) {
  for (int i = 0; i < 3000; i++) {
    char *stack = memset(memalign(4096, 65536), 'x', 65536);
    REQUIRE(mprotect(stack, 4096, PROT_NONE) == 0);
  }
  require_small();
}

CASE(under_a_limit) {
  REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){300 * MIB, 300 * MIB}) == 0);
  for (int i = 0; i < 100; i++) REQUIRE(hide(malloc(40 * MIB)));
  REQUIRE(malloc(1000 * MIB) == NULL && errno == ENOMEM);
}

CASE(double_free) {
  char *block = make();
  free(hide(block)), free(block);
}
