// Blocks that are lost, and correct programs that might be mistaken for wrong ones.
#include "cases.h"

#include <fcntl.h>
#include <setjmp.h>
#include <sys/resource.h>

struct node {
  struct node *next;
  char padding[24];
};

static void *volatile kept;
static __thread void *volatile kept_by_thread;
static pthread_barrier_t ready;

__attribute__((noinline)) static void lose(size_t size) { hide(malloc(size)); }

__attribute__((noinline)) static struct node *list(int length) {
  struct node *head = NULL;
  while (length--) {
    struct node *node = calloc(1, sizeof *node);
    node->next = head, head = node;
  }
  return (struct node *)hide(head);
}

CASE(every_class) {
  for (int i = 0; i < 3; i++) lose(100);
  lose(5000);
  list(4);
  kept = hide(list(2)) + 16;
  kept_by_thread = malloc(7);
}
CASE(long_list) { list(200000); }
CASE(cycle) {
  struct node *head = list(2);
  head->next->next = head;
}
CASE(pointer_in_a_freed_block) { free(list(2)); }
CASE(at_reused_addresses) {
  for (int i = 0; i < 30; i++) free(hide(malloc(20)));
  for (int i = 0; i < 100; i++) lose(20);
}
CASE(then_exit) { lose(100), scrub(), exit(0); }
CASE(before_fork) {
  lose(100), scrub();
  if (fork() == 0) lose(11), scrub(), exit(0);
  wait(NULL);
}

static void *lose_three_ways(void *argument) {
  lose(100);
  kept_by_thread = malloc(20);
  return argument;
}
CASE(in_a_joined_thread) { pthread_join(start(lose_three_ways, malloc(3)), NULL); }

static void *hold_on_the_stack(void *unused) {
  void *volatile block = malloc(10);
  kept_by_thread = malloc(10);
  block_every_signal();
  pthread_barrier_wait(&ready);
  while (block) pause();
  return unused;
}
static void *hold_in_a_register(void *unused) {
  static pthread_key_t key;
  pthread_key_create(&key, NULL);
  pthread_setspecific(key, malloc(10));
  pthread_barrier_wait(&ready);
  for (char *block = malloc(10); block;) block = hide(block);
  return unused;
}
static void *keep_allocating(void *unused) {
  pthread_barrier_wait(&ready);
  for (size_t size = 1;; size = size * 7 % 5003) free(realloc(hide(malloc(size)), 2 * size));
  return unused;
}
CASE(running_threads) {
  pthread_barrier_init(&ready, NULL, 5);
  start(hold_on_the_stack, NULL), start(hold_in_a_register, NULL);
  start(keep_allocating, NULL), start(keep_allocating, NULL);
  pthread_barrier_wait(&ready);
  for (int i = 0; i < 10; i++) {
    if (fork() == 0) exit(0);
    wait(NULL);
  }
}

static void note_cancelled(void *flag) { *(int *)flag = 1; }
static void *wait_to_be_cancelled(void *flag) {
  pthread_cleanup_push(note_cancelled, flag);
  sleep(100);
  pthread_cleanup_pop(0);
  return NULL;
}
CASE(cancelled_thread) {
  int was_cancelled = 0;
  pthread_t thread = start(wait_to_be_cancelled, &was_cancelled);
  pthread_cancel(thread), pthread_join(thread, NULL);
  REQUIRE(was_cancelled);
}

static void *outlive_main(void *main_thread) {
  pthread_join((pthread_t)main_thread, NULL);
  exit(0);
}
CASE(main_ends_first) { start(outlive_main, (void *)pthread_self()), pthread_exit(NULL); }

static void **mapping(size_t size, int flags, int file) {
  void **pages = mmap(NULL, size, PROT_READ | PROT_WRITE, flags | MAP_NORESERVE, file, 0);
  REQUIRE(pages != MAP_FAILED);
  return pages;
}
CASE(in_mappings) {
  size_t huge = (size_t)16 << 30, page = getpagesize();
  mapping(huge, MAP_PRIVATE | MAP_ANONYMOUS, -1)[huge / 16] = malloc(10);
  mapping(page, MAP_SHARED | MAP_ANONYMOUS, -1)[0] = malloc(10);
  char *code = (char *)mapping(2 * page, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  memcpy(code + page - 3, &(void *){malloc(10)}, sizeof(void *));
  mprotect(code, 2 * page, PROT_READ | PROT_EXEC);
  void **frozen = mapping(page, MAP_PRIVATE | MAP_ANONYMOUS, -1);
  frozen[0] = malloc(10);
  mprotect(frozen, page, PROT_READ);
  mapping(4 * page, MAP_PRIVATE, memfd_create("empty", 0));
  REQUIRE(mprotect(kept = valloc(3 * page), page, PROT_NONE) == 0);
}

static sigjmp_buf recovery;
static void recover(int signal, siginfo_t *info, void *context) {
  siglongjmp(recovery, signal == SIGSEGV && info->si_addr == kept && context ? 1 : 2);
}
CASE(own_fault_handler) {
  struct sigaction wanted = {.sa_sigaction = recover, .sa_flags = SA_SIGINFO | SA_RESETHAND}, seen;
  REQUIRE(sigaction(SIGSEGV, &wanted, &seen) == 0 && seen.sa_handler == SIG_DFL);
  REQUIRE(sigaction(SIGSEGV, NULL, &seen) == 0 && seen.sa_sigaction == recover);
  mprotect(kept = valloc(getpagesize()), getpagesize(), PROT_READ);
  int outcome = sigsetjmp(recovery, 1);
  if (outcome == 0) *(volatile char *)kept = 0;
  REQUIRE(outcome == 1 && signal(SIGSEGV, SIG_DFL) == SIG_DFL);
}

CASE(contract) {
  for (size_t size = 1; size < 3 << 20; size += size / 3 + 1) {
    char *block = hide(malloc(size)), *zeros = hide(calloc(size, 1));
    REQUIRE(malloc_usable_size(block) == size && (uintptr_t)block % 16 == 0);
    REQUIRE(block[0] != 0 && block[size / 2 / 8 * 8] != 0 && zeros[0] == 0 && zeros[size - 1] == 0);
    memset(block, 'x', size);
    block = realloc(block, size + 1);
    REQUIRE(block[size - 1] == 'x' && block[size] != 0);
    errno = EDOM;
    free(block), free(zeros);
    REQUIRE(errno == EDOM);
    for (size_t align = 32; align <= 65536; align *= 8) {
      REQUIRE((uintptr_t)(block = hide(memalign(align, size))) % align == 0);
      free(memset(block, 0, size));
    }
  }
  volatile size_t huge = -1;
  REQUIRE(malloc(huge) == NULL && errno == ENOMEM && malloc(huge >> 24) == NULL);
}

// Copying it every time would take minutes.
CASE(growth_by_small_steps) {
  char *buffer = NULL;
  for (size_t size = 1; size < 4 << 20; size += 16) (buffer = realloc(buffer, size))[size - 1] = 'x';
  for (size_t size = 1; size < 4 << 20; size += 16) REQUIRE(buffer[size - 1] == 'x');
  free(buffer);
}

CASE(little_address_space) {
  REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){400 << 20, 400 << 20}) == 0);
  for (int i = 0; i < 30; i++) {
    REQUIRE(kept = malloc(100 << 20));
    free(kept);
  }
}

CASE(no_address_space) {
  REQUIRE(setrlimit(RLIMIT_AS, &(struct rlimit){150 << 20, 150 << 20}) == 0);
  for (void **block; (block = malloc(20000));) *block = kept, kept = block;
  REQUIRE(errno == ENOMEM);
}
