// Churn for callgrind to count, at 1 and 100 times the live blocks, free chunks or threads.
//
// It makes two dumps: the loop over the allocator, then the same loop over functions that do
// nothing. Their difference is the allocator's. The result is the number of calls in one loop.
#include <valgrind/callgrind.h>

#include "workload.h"

typedef struct {
  uint32_t threads, live, holes, steps;
  unsigned low, high;
} Scene;

static Scene scene;
static pthread_barrier_t phase;

static void *idle_malloc(size_t size) { return (void *)size; }
static void idle_free(void *block) { (void)block; }

__attribute__((noipa)) static void loop(Rng rng, uint64_t **set, void *(*allocate)(size_t), void (*dispose)(void *)) {
  for (uint32_t step = 0; step < scene.steps; step++) {
    uint32_t at = below(&rng, scene.live);
    dispose(set[at]);
    set[at] = allocate(log_size(&rng, scene.low, scene.high));
  }
}

// Waits until every thread has finished a phase and the main thread has dumped its count.
static void end_phase(void) {
  pthread_barrier_wait(&phase);
  pthread_barrier_wait(&phase);
}

static void *worker(void *seed) {
  Rng rng = (uintptr_t)seed;
  uint64_t **set = filled_set(&rng, scene.live, scene.low, scene.high);
  // Freeing every other block leaves holes that cannot merge.
  uint64_t **pinned = filled_set(&rng, 2 * scene.holes, scene.low, scene.high);
  for (uint32_t i = 0; i < scene.holes; i++) free(pinned[2 * i]);
  loop(rng + 1, set, malloc, free);
  end_phase();
  loop(rng, set, malloc, free);
  end_phase();
  loop(rng, set, idle_malloc, idle_free);
  end_phase();
  return NULL;
}

static uint64_t count(Rng rng, Scene chosen) {
  scene = chosen;
  pthread_t threads[scene.threads];
  pthread_barrier_init(&phase, NULL, scene.threads + 1);
  for (uint32_t i = 0; i < scene.threads; i++) threads[i] = spawn(worker, (void *)(uintptr_t)(rng + i));
  pthread_barrier_wait(&phase);
  CALLGRIND_START_INSTRUMENTATION;
  for (int dump = 0; dump < 2; dump++) {
    end_phase();
    CALLGRIND_DUMP_STATS;
  }
  CALLGRIND_STOP_INSTRUMENTATION;
  pthread_barrier_wait(&phase);
  for (uint32_t i = 0; i < scene.threads; i++) pthread_join(threads[i], NULL);
  return 2 * (uint64_t)scene.steps * scene.threads;
}

static Scene live_blocks(uint32_t live) {
  return (Scene){.threads = 1, .live = live, .steps = 100000, .low = 3, .high = 10};
}

static Scene free_chunks(uint32_t holes) {
  return (Scene){.threads = 1, .live = 500, .holes = holes, .steps = 50000, .low = 10, .high = 16};
}

static Scene busy_threads(uint32_t threads) {
  return (Scene){.threads = threads, .live = 500, .steps = 4000, .low = 3, .high = 12};
}

static uint64_t live_1x(Rng rng) { return count(rng, live_blocks(2000)); }
static uint64_t live_100x(Rng rng) { return count(rng, live_blocks(200000)); }
static uint64_t holes_1x(Rng rng) { return count(rng, free_chunks(100)); }
static uint64_t holes_100x(Rng rng) { return count(rng, free_chunks(10000)); }
static uint64_t threads_1x(Rng rng) { return count(rng, busy_threads(1)); }
static uint64_t threads_100x(Rng rng) { return count(rng, busy_threads(100)); }

MAIN({"live-blocks-1x", live_1x}, {"live-blocks-100x", live_100x}, {"free-chunks-1x", holes_1x},
     {"free-chunks-100x", holes_100x}, {"threads-1x", threads_1x}, {"threads-100x", threads_100x})
