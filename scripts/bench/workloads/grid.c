// One cell of a grid of operations, block sizes, access patterns and thread counts.
//
//   grid OPERATION SIZE FILL THREAD_COUNT SEED STEP_COUNT
//
// Block sizes are drawn from [SIZE, 2 * SIZE). With a FILL of 1 every cache line of a block is written,
// and with 0 only its first byte. A STEP_COUNT of 0 prints how many steps a thread completes in 100 ms.
#include <malloc.h>
#include <stdatomic.h>
#include <stdbool.h>

#include "workload.h"

enum { MAX_BLOCK_COUNT = 1024, MAX_THREAD_COUNT = 64, LIVE_BYTES = 64 << 20, CALIBRATION_NS = 100000000 };
enum { CACHE_LINE = 64, PAGE = 4096 };

typedef struct {
  _Alignas(128) Rng rng;
  long step_count;
  size_t batch_length;
  char *blocks[MAX_BLOCK_COUNT];
} Worker;

static size_t base_size, block_count;
static bool fills_blocks;
static void (*run_step)(Worker *);
static _Atomic(char *) exchange_slots[MAX_BLOCK_COUNT];

static size_t draw_size(Worker *worker) { return base_size + below(&worker->rng, base_size); }

// Writes to block[start, end).
static char *fill_block(char *block, size_t start, size_t end) {
  if (!block) abort();
  block[0] = 1;
  if (fills_blocks)
    for (size_t offset = start; offset < end; offset += CACHE_LINE) block[offset] = 1;
  return block;
}

static char *allocate_block(Worker *worker) {
  size_t size = draw_size(worker);
  return fill_block(malloc(size), 0, size);
}

static char **free_random_slot(Worker *worker) {
  char **slot = &worker->blocks[below(&worker->rng, block_count)];
  free(*slot);
  return slot;
}

static void run_pair(Worker *worker) { free(allocate_block(worker)); }

static void run_batch(Worker *worker) {
  worker->blocks[worker->batch_length++] = allocate_block(worker);
  if (worker->batch_length < block_count) return;
  for (size_t i = 0; i < block_count; i++) free(worker->blocks[i]);
  worker->batch_length = 0;
}

static void run_churn(Worker *worker) {
  char **slot = free_random_slot(worker);
  *slot = allocate_block(worker);
}

static void run_exchange(Worker *worker) {
  char *block = allocate_block(worker);
  free(atomic_exchange(&exchange_slots[below(&worker->rng, block_count)], block));
}

static void run_calloc(Worker *worker) {
  size_t size = draw_size(worker);
  free(fill_block(calloc(1, size), 0, size));
}

static void run_aligned(Worker *worker) {
  char **slot = free_random_slot(worker);
  size_t size = draw_size(worker);
  *slot = fill_block(memalign(base_size < PAGE ? CACHE_LINE : PAGE, size), 0, size);
}

static void run_grow(Worker *worker) {
  size_t final_size = draw_size(worker), old_size = 0;
  char *block = NULL;
  for (size_t size = final_size / 16; size <= final_size; old_size = size, size *= 2)
    block = fill_block(realloc(block, size), old_size, size);
  free(block);
}

static void run_shrink(Worker *worker) {
  char **slot = free_random_slot(worker);
  size_t size = draw_size(worker), used_size = 1 + below(&worker->rng, size / 2);
  *slot = realloc(fill_block(malloc(size), 0, used_size), used_size);
}

static void run_steps(Worker *worker, long count) {
  while (count--) run_step(worker);
}

static void *run_worker(void *argument) {
  Worker *worker = argument;
  if (worker->step_count) {
    run_steps(worker, worker->step_count);
    return NULL;
  }
  for (uint64_t deadline = now_ns() + CALIBRATION_NS; now_ns() < deadline;) {
    // Batches grow, so that reading the clock is a small part of the time.
    long count = 1 + worker->step_count / 16;
    run_steps(worker, count);
    worker->step_count += count;
  }
  return NULL;
}

int main(int argc, char **argv) {
  static const struct {
    const char *name;
    void (*run)(Worker *);
  } OPERATIONS[] = {{"pair", run_pair},     {"batch", run_batch},     {"churn", run_churn}, {"exchange", run_exchange},
                    {"calloc", run_calloc}, {"aligned", run_aligned}, {"grow", run_grow},   {"shrink", run_shrink}};
  static Worker workers[MAX_THREAD_COUNT];
  pthread_t threads[MAX_THREAD_COUNT];
  int thread_count = 0;
  if (argc == 7) {
    for (size_t i = 0; i < COUNT(OPERATIONS); i++)
      if (!strcmp(argv[1], OPERATIONS[i].name)) run_step = OPERATIONS[i].run;
    base_size = atol(argv[2]);
    fills_blocks = atoi(argv[3]);
    thread_count = atoi(argv[4]);
  }
  if (!run_step || base_size < 16 || thread_count < 1 || thread_count > MAX_THREAD_COUNT) {
    fprintf(stderr, "usage: %s OPERATION SIZE FILL THREAD_COUNT SEED STEP_COUNT\n", argv[0]);
    return 2;
  }
  block_count = LIVE_BYTES / base_size / thread_count;
  block_count = block_count < 2 ? 2 : block_count > MAX_BLOCK_COUNT ? MAX_BLOCK_COUNT : block_count;
  for (int i = 0; i < thread_count; i++) {
    workers[i].rng = strtoull(argv[5], NULL, 10) + i;
    workers[i].step_count = atol(argv[6]);
  }
  for (int i = 1; i < thread_count; i++) threads[i] = spawn(run_worker, &workers[i]);
  run_worker(&workers[0]);
  for (int i = 1; i < thread_count; i++) pthread_join(threads[i], NULL);
  printf("%ld\n", workers[0].step_count);
  return 0;
}
