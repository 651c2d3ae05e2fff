// Times single calls while a heap grows, churns and is torn down. Each time includes one clock read.
#include "workload.h"

enum { LIVE = 100000, LONGEST_COUNTED_NS = 1000000 };

typedef struct {
  uint32_t calls_taking[LONGEST_COUNTED_NS + 1];
  uint64_t calls, longest;
} Histogram;

static Histogram mallocs, frees;

static void record(Histogram *histogram, uint64_t ns) {
  histogram->calls_taking[ns < LONGEST_COUNTED_NS ? ns : LONGEST_COUNTED_NS]++;
  histogram->calls++;
  if (ns > histogram->longest) histogram->longest = ns;
}

static void report(const char *call, const Histogram *histogram) {
  static const double percentiles[] = {99, 99.9, 99.99};
  char label[32];
  uint64_t ns = 0, seen = histogram->calls_taking[0];
  for (size_t i = 0; i < COUNT(percentiles); i++) {
    while (seen < histogram->calls * percentiles[i] / 100) seen += histogram->calls_taking[++ns];
    snprintf(label, sizeof label, "%s p%g", call, percentiles[i]);
    figure(label, ns, "ns");
  }
  snprintf(label, sizeof label, "%s max", call);
  figure(label, histogram->longest, "ns");
}

// One block in a thousand is large.
static uint64_t *timed_malloc(Rng *rng) {
  size_t size = below(rng, 1000) ? log_size(rng, 3, 12) : log_size(rng, 12, 21);
  uint64_t start = now_ns(), *block = malloc(size);
  record(&mallocs, now_ns() - start);
  *block = size;
  return block;
}

static uint64_t timed_free(uint64_t *block) {
  uint64_t stamp = *block, start = now_ns();
  free(block);
  record(&frees, now_ns() - start);
  return stamp;
}

static uint64_t tail(Rng rng) {
  static uint64_t *set[LIVE];
  uint64_t sum = 0;
  for (int i = 0; i < LIVE; i++) set[i] = timed_malloc(&rng);
  for (long steps = repeats(1000000); steps--;) {
    uint32_t at = below(&rng, LIVE);
    sum += timed_free(set[at]);
    set[at] = timed_malloc(&rng);
  }
  for (int i = 0; i < LIVE; i++) sum += timed_free(set[i]);
  report("malloc", &mallocs);
  report("free", &frees);
  return sum;
}

MAIN({"tail", tail})
