// The same churn over 1, 10 and 100 times the live heap. Building the heap is not timed.
#include "workload.h"

static uint64_t timed_churn(Rng rng, uint32_t live) {
  uint64_t **set = filled_set(&rng, live, 3, 10);
  long steps = repeats(2000000);
  uint64_t start = get_cpu_ns(), sum = replace_randomly(&rng, set, live, steps, 3, 10);
  figure("", (double)(get_cpu_ns() - start) / steps, "ns");
  return sum;
}

static uint64_t heap_1x(Rng rng) { return timed_churn(rng, 20000); }
static uint64_t heap_10x(Rng rng) { return timed_churn(rng, 200000); }
static uint64_t heap_100x(Rng rng) { return timed_churn(rng, 2000000); }

MAIN({"heap-1x", heap_1x}, {"heap-10x", heap_10x}, {"heap-100x", heap_100x})
