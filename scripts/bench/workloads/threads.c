// Allocator-bound workloads on several threads.
#include <sched.h>
#include <stdatomic.h>

#include "workload.h"

typedef struct {
  _Alignas(128) pthread_t thread;
  Rng rng;
  long steps;
  uint32_t live;
  uint64_t **set, sum;
} Worker;

static Worker workers[1000];
static pthread_barrier_t all_started;

static void hire(Rng rng, int count, long steps) {
  for (int i = 0; i < count; i++) workers[i] = (Worker){.rng = rng + i, .steps = steps};
  pthread_barrier_init(&all_started, NULL, count);
}

static uint64_t run_workers(int count, void *(*body)(void *)) {
  uint64_t sum = 0;
  for (int i = 0; i < count; i++) workers[i].thread = spawn(body, &workers[i]);
  for (int i = 0; i < count; i++) {
    pthread_join(workers[i].thread, NULL);
    sum += workers[i].sum;
  }
  return sum;
}

// The barrier keeps every thread's set alive at once, however few cores there are.
static void *churn_worker(void *argument) {
  Worker *self = argument;
  uint64_t **set = filled_set(&self->rng, self->live, 3, 12);
  pthread_barrier_wait(&all_started);
  self->sum = replace_randomly(&self->rng, set, self->live, self->steps, 3, 12);
  self->sum += release_set(set, self->live);
  return NULL;
}

static uint64_t parallel_churn(Rng rng, int count, uint32_t live) {
  hire(rng, count, repeats(10000000) / count);
  for (int i = 0; i < count; i++) workers[i].live = live;
  return run_workers(count, churn_worker);
}

static uint64_t threads_1(Rng rng) { return parallel_churn(rng, 1, 4000); }
static uint64_t threads_2(Rng rng) { return parallel_churn(rng, 2, 4000); }
static uint64_t threads_64(Rng rng) { return parallel_churn(rng, 64, 1000); }
static uint64_t threads_1000(Rng rng) { return parallel_churn(rng, 1000, 100); }

// One thread allocates messages and another frees them.
enum { RING = 64, PARCEL = 256 };
static uint64_t *ring[RING][PARCEL];
static _Alignas(128) atomic_long sent;
static _Alignas(128) atomic_long received;

static void *handoff_worker(void *argument) {
  Worker *self = argument;
  Rng rng = self->rng;
  uint64_t sum = 0;
  for (long n = 0; n < self->steps; n++) {
    if (self == workers) {
      while (n - received >= RING) sched_yield();
      for (int i = 0; i < PARCEL; i++) ring[n % RING][i] = stamped(log_size(&rng, 4, 9));
      sent = n + 1;
    } else {
      while (sent <= n) sched_yield();
      for (int i = 0; i < PARCEL; i++) sum += release(ring[n % RING][i]);
      received = n + 1;
    }
  }
  self->sum = sum;
  return NULL;
}

static uint64_t handoff(Rng rng) {
  hire(rng, 2, repeats(15000));
  return run_workers(2, handoff_worker);
}

// Short-lived threads, each taking over the blocks that the last one left.
enum { HEIRS = 4, INHERITED = 2000 };

static void *heir_worker(void *argument) {
  Worker *self = argument;
  self->sum = replace_randomly(&self->rng, self->set, INHERITED, self->steps, 3, 11);
  return NULL;
}

static uint64_t short_threads(Rng rng) {
  uint64_t sum = 0;
  hire(rng, HEIRS, 2 * INHERITED);
  for (int i = 0; i < HEIRS; i++) workers[i].set = calloc(INHERITED, sizeof(void *));
  for (long rounds = repeats(300); rounds--;) sum += run_workers(HEIRS, heir_worker);
  return sum;
}

// Each request uses scratch blocks, then stores a record in a shared table and frees the record
// that it displaces, which most often another thread made.
enum { SERVERS = 8, SESSIONS = 20000, FIELDS = 6, SCRATCH = 4 };
static _Atomic(uint64_t **) sessions[SESSIONS];

static uint64_t close_session(uint64_t **record) { return record ? release_set(record, FIELDS) : 0; }

static void *server_worker(void *argument) {
  Worker *self = argument;
  pthread_barrier_wait(&all_started);
  while (self->steps--) {
    uint64_t **scratch = filled_set(&self->rng, SCRATCH, 5, 14);
    uint64_t **record = filled_set(&self->rng, FIELDS, 4, 10);
    self->sum += close_session(atomic_exchange(&sessions[below(&self->rng, SESSIONS)], record));
    self->sum += release_set(scratch, SCRATCH);
  }
  return NULL;
}

static uint64_t server(Rng rng) {
  hire(rng, SERVERS, repeats(600000) / SERVERS);
  uint64_t sum = run_workers(SERVERS, server_worker);
  for (int i = 0; i < SESSIONS; i++) sum += close_session(sessions[i]);
  return sum;
}

MAIN({"threads-1", threads_1}, {"threads-2", threads_2}, {"threads-64", threads_64}, {"threads-1000", threads_1000},
     {"handoff", handoff}, {"short-threads", short_threads}, {"server", server})
