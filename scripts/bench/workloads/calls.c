// Times each exported call, fork and thread start, beside a heap of a given size and thread count.
#include <dlfcn.h>
#include <malloc.h>
#include <sys/wait.h>
#include <unistd.h>

#include "workload.h"

// glibc has these from 2.43, and there they only call free.
extern void free_sized(void *, size_t) __attribute__((weak));
extern void free_aligned_sized(void *, size_t, size_t) __attribute__((weak));

static FILE *sink;
static void *kept[16];
static volatile size_t answer;

static void *written(void *block) {
  *(volatile char *)block = 1;
  return block;
}

static void *aligned_by_posix(size_t alignment, size_t size) {
  void *block;
  if (posix_memalign(&block, alignment, size)) abort();
  return block;
}

static void fork_and_wait(void) {
  int status;
  pid_t child = fork();
  if (child == 0) _exit(release(stamped(64)) != 64);
  if (child < 0 || waitpid(child, &status, 0) < 0 || status) abort();
}

static void *brief_thread(void *unused) {
  for (size_t size = 16; size <= 4096; size *= 2) release(stamped(size));
  return unused;
}

// A loop for each call keeps an indirect jump out of the times. `size` steps through 16 classes.
#define TIMED(name, statement)                                                                                         \
  static void name(long count) {                                                                                       \
    while (count--) {                                                                                                  \
      size_t slot = count % COUNT(kept);                                                                               \
      __attribute__((unused)) size_t size = 64 + 64 * slot;                                                            \
      statement;                                                                                                       \
    }                                                                                                                  \
  }

TIMED(time_malloc, free(written(malloc(size))))
TIMED(time_malloc_large, free(written(malloc(size << 10))))
TIMED(time_calloc, free(written(calloc(1, size))))
TIMED(time_calloc_large, free(written(calloc(1, size << 10))))
TIMED(time_realloc, free(realloc(written(malloc(size)), 2 * size)))
TIMED(time_realloc_large, free(realloc(written(malloc(size << 10)), size << 11)))
TIMED(time_reallocarray, free(reallocarray(written(malloc(size)), 2, size)))
TIMED(time_posix_memalign, free(written(aligned_by_posix(64, size))))
TIMED(time_aligned_alloc, free(written(aligned_alloc(32, size))))
TIMED(time_memalign, free(written(memalign(256, size))))
TIMED(time_valloc, free(written(valloc(size))))
TIMED(time_pvalloc, free(written(pvalloc(size))))
TIMED(time_usable_size, answer = malloc_usable_size(kept[slot]))
TIMED(time_free_sized, void *block = written(malloc(size)); free_sized ? free_sized(block, size) : free(block))
TIMED(time_free_aligned_sized, void *block = written(aligned_alloc(64, size));
      free_aligned_sized ? free_aligned_sized(block, 64, size) : free(block))
TIMED(time_fork, fork_and_wait())
TIMED(time_thread, pthread_join(spawn(brief_thread, NULL), NULL))
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
TIMED(time_mallinfo, answer = mallinfo().uordblks)
TIMED(time_mallinfo2, answer = mallinfo2().uordblks)
TIMED(time_malloc_info, malloc_info(0, sink))
TIMED(time_malloc_stats, malloc_stats())
TIMED(time_malloc_trim, free(written(malloc(size << 6))); malloc_trim(0))
TIMED(time_mallopt, mallopt(M_PERTURB, 0))

static const struct {
  const char *name;
  void (*repeat)(long);
  // Unless the allocator defines this call itself, it would act on glibc's empty heap.
  int needs_own_definition;
} CALLS[] = {
    {"malloc", time_malloc, 0},
    {"malloc large", time_malloc_large, 0},
    {"calloc", time_calloc, 0},
    {"calloc large", time_calloc_large, 0},
    {"realloc", time_realloc, 0},
    {"realloc large", time_realloc_large, 0},
    {"reallocarray", time_reallocarray, 0},
    {"posix_memalign", time_posix_memalign, 1},
    {"aligned_alloc", time_aligned_alloc, 1},
    {"memalign", time_memalign, 1},
    {"valloc", time_valloc, 1},
    {"pvalloc", time_pvalloc, 1},
    {"malloc_usable_size", time_usable_size, 1},
    {"free_sized", time_free_sized, 0},
    {"free_aligned_sized", time_free_aligned_sized, 0},
    {"thread start", time_thread, 0},
    {"fork", time_fork, 0},
    {"mallinfo", time_mallinfo, 1},
    {"mallinfo2", time_mallinfo2, 1},
    {"malloc_info", time_malloc_info, 1},
    {"malloc_stats", time_malloc_stats, 1},
    {"malloc_trim", time_malloc_trim, 1},
    {"mallopt", time_mallopt, 1},
};

static void *library_defining(const char *symbol) {
  Dl_info library;
  return dladdr(dlsym(RTLD_DEFAULT, symbol), &library) ? library.dli_fbase : NULL;
}

static double ns_for(void (*repeat)(long), long count) {
  uint64_t start = now_ns();
  repeat(count);
  return now_ns() - start;
}

// Warms up, then doubles the count until a loop is long enough to time. Loops cover every size
// equally, unless one call takes milliseconds.
static double ns_per_call(void (*repeat)(long)) {
  repeat(1);
  long count = ns_for(repeat, 1) < 2e6 ? COUNT(kept) : 1;
  for (repeat(count);; count *= 2) {
    // The better of two, or one stall would end the doubling and pass for the usual time.
    double first = ns_for(repeat, count), second = ns_for(repeat, count);
    double elapsed = first < second ? first : second;
    if (elapsed >= 3e6 * length) return elapsed / count;
  }
}

static void time_calls(void) {
  // malloc_stats writes to the descriptor, whatever the stream is.
  int saved_stderr = dup(STDERR_FILENO);
  sink = fopen("/dev/null", "w");
  for (size_t i = 0; i < COUNT(kept); i++) kept[i] = malloc(16 << i % 10);
  for (size_t i = 0; i < COUNT(CALLS); i++) {
    if (CALLS[i].needs_own_definition && library_defining(CALLS[i].name) != library_defining("malloc")) continue;
    dup2(CALLS[i].repeat == time_malloc_stats ? fileno(sink) : saved_stderr, STDERR_FILENO);
    figure(CALLS[i].name, ns_per_call(CALLS[i].repeat), "ns");
  }
}

// Allocates `bytes` in blocks of up to 64 KiB, then frees one in eight so that the heap has holes.
static uint64_t build_heap(Rng rng, size_t bytes) {
  uint64_t sum = 0;
  void *holes = NULL;
  for (size_t size; sum < bytes; sum += size) {
    void **block = written(malloc(size = log_size(&rng, 4, 16)));
    if (below(&rng, 8)) continue;
    *block = holes;
    holes = block;
  }
  for (void **hole; (hole = holes); free(hole)) holes = *hole;
  return sum;
}

static pthread_barrier_t all_parked;

static void *parked_thread(void *seed) {
  build_heap((uintptr_t)seed, 64 << 10);
  pthread_barrier_wait(&all_parked);
  pause();
  return NULL;
}

static uint64_t calls_beside(Rng rng, size_t heap_bytes, int threads) {
  pthread_barrier_init(&all_parked, NULL, threads);
  for (int i = 1; i < threads; i++) spawn(parked_thread, (void *)(uintptr_t)(rng + i));
  pthread_barrier_wait(&all_parked);
  uint64_t sum = build_heap(rng, heap_bytes);
  time_calls();
  return sum;
}

static uint64_t small_heap(Rng rng) { return calls_beside(rng, 1 << 20, 1); }
static uint64_t huge_heap(Rng rng) { return calls_beside(rng, (size_t)8 << 30, 1); }
static uint64_t many_threads(Rng rng) { return calls_beside(rng, 1 << 20, 1000); }

MAIN({"1MiB", small_heap}, {"8GiB", huge_heap}, {"1000-threads", many_threads})
