// What the C and C++ workloads share, and how they talk to the runner.
//
//   PROGRAM                     lists its workloads
//   PROGRAM NAME SEED LENGTH    runs one, with its repetitions multiplied by LENGTH
//
// A workload writes to the blocks it gets and returns a checksum that is the same under every
// allocator. The runner times the whole process, unless the workload reports figures of its own.
#pragma once
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))

typedef uint64_t Rng;

typedef struct {
  const char *name;
  uint64_t (*run)(Rng);
} Workload;

static double length = 1;

static inline long repeats(long usual) { return 1 + (long)(usual * length); }

static inline uint32_t below(Rng *rng, uint32_t bound) {
  *rng = *rng * 6364136223846793005u + 1442695040888963407u;
  return (uint32_t)(((*rng >> 32) * bound) >> 32);
}

// A size in [2^low, 2^high), every octave equally likely.
static inline size_t log_size(Rng *rng, unsigned low, unsigned high) {
  uint32_t octave = 1u << (low + below(rng, high - low));
  return octave + below(rng, octave);
}

static inline uint64_t *stamped(size_t size) {
  uint64_t *block = (uint64_t *)malloc(size);
  *block = size;
  return block;
}

static inline uint64_t release(uint64_t *block) {
  uint64_t stamp = block ? *block : 0;
  free(block);
  return stamp;
}

static inline void touch_pages(char *block, size_t from, size_t size) {
  for (size_t at = from; at < size; at += 4096) block[at] = 1;
}

static inline uint64_t **filled_set(Rng *rng, uint32_t live, unsigned low, unsigned high) {
  uint64_t **set = (uint64_t **)malloc(live * sizeof *set);
  for (uint32_t i = 0; i < live; i++) set[i] = stamped(log_size(rng, low, high));
  return set;
}

static inline uint64_t replace_randomly(Rng *rng, uint64_t **set, uint32_t live, long steps, unsigned low,
                                        unsigned high) {
  Rng local = *rng;
  uint64_t sum = 0;
  while (steps--) {
    uint32_t at = below(&local, live);
    sum += release(set[at]);
    set[at] = stamped(log_size(&local, low, high));
  }
  *rng = local;
  return sum;
}

static inline uint64_t release_set(uint64_t **set, uint32_t live) {
  uint64_t sum = 0;
  while (live--) sum += release(set[live]);
  free(set);
  return sum;
}

// The whole life of a set whose members are replaced at random.
static inline uint64_t churn(Rng rng, uint32_t live, long steps, unsigned low, unsigned high) {
  uint64_t **set = filled_set(&rng, live, low, high);
  uint64_t sum = replace_randomly(&rng, set, live, steps, low, high);
  return sum + release_set(set, live);
}

// Stacks are small so that a thousand threads fit anywhere.
static inline pthread_t spawn(void *(*body)(void *), void *argument) {
  pthread_t thread;
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  pthread_attr_setstacksize(&attributes, 256 << 10);
  int error = pthread_create(&thread, &attributes, body, argument);
  pthread_attr_destroy(&attributes);
  if (!error) return thread;
  fprintf(stderr, "cannot start a thread: %s\n", strerror(error));
  exit(1);
}

static inline uint64_t read_clock_ns(clockid_t clock) {
  struct timespec time;
  clock_gettime(clock, &time);
  return time.tv_sec * UINT64_C(1000000000) + time.tv_nsec;
}

static inline uint64_t now_ns(void) { return read_clock_ns(CLOCK_MONOTONIC); }

// For a workload that runs in time slices: this clock stops between them.
static inline uint64_t get_cpu_ns(void) { return read_clock_ns(CLOCK_THREAD_CPUTIME_ID); }

// Reports a measurement, of which less is better. The label may be empty.
static inline void figure(const char *label, double value, const char *unit) {
  printf("figure\t%s\t%f\t%s\n", label, value, unit);
}

static inline int run_named(int argc, char **argv, const Workload *workloads, size_t count) {
  for (size_t i = 0; i < count; i++) {
    if (argc == 1) {
      puts(workloads[i].name);
    } else if (argc == 4 && !strcmp(argv[1], workloads[i].name)) {
      length = atof(argv[3]);
      printf("%" PRIu64 "\n", workloads[i].run(strtoull(argv[2], NULL, 10)));
      return 0;
    }
  }
  if (argc > 1) fprintf(stderr, "usage: %s [NAME SEED LENGTH]\n", argv[0]);
  return argc > 1;
}

#define MAIN(...)                                                                                                      \
  int main(int argc, char **argv) {                                                                                    \
    static const Workload workloads[] = {__VA_ARGS__};                                                                 \
    return run_named(argc, argv, workloads, COUNT(workloads));                                                         \
  }
