// Resident memory over a long run that fragments the heap.
//
// Each wave allocates 64 MiB in a size range of its own and frees all but a twentieth. Those
// survivors pin the memory around them for eight waves, so the live heap peaks at about 90 MiB.
#include <unistd.h>

#include "workload.h"

enum { WAVE_BYTES = 64 << 20, SURVIVOR_ODDS = 20, SURVIVOR_WAVES = 8, CHECKPOINTS = 4 };

typedef struct Link {
  struct Link *next;
  size_t size;
} Link;

static double resident_mib(void) {
  long pages;
  FILE *statm = fopen("/proc/self/statm", "r");
  if (!statm || fscanf(statm, "%*d %ld", &pages) != 1) abort();
  fclose(statm);
  return (double)pages * sysconf(_SC_PAGESIZE) / (1 << 20);
}

static uint64_t release_list(Link **list) {
  uint64_t sum = 0;
  for (Link *link; (link = *list); free(link)) {
    sum += link->size;
    *list = link->next;
  }
  return sum;
}

// Returns the blocks that do not survive.
static Link *allocate_wave(Rng *rng, unsigned low, Link **survivors) {
  Link *doomed = NULL;
  for (size_t bytes = 0, size; bytes < WAVE_BYTES; bytes += size) {
    Link *link = malloc(size = log_size(rng, low, low + 3));
    touch_pages((char *)link, 0, size);
    Link **list = below(rng, SURVIVOR_ODDS) ? &doomed : survivors;
    *link = (Link){*list, size};
    *list = link;
  }
  return doomed;
}

// Allocators without a background thread return memory only from inside their calls.
static uint64_t tick_over_for_2_seconds(Rng rng) {
  uint64_t sum = 0;
  for (int tick = 0; tick < 200; tick++) {
    sum += churn(rng + tick, 100, 1000, 3, 12);
    usleep(10000);
  }
  return sum;
}

static uint64_t waves(Rng rng) {
  Link *survivors[SURVIVOR_WAVES] = {0};
  uint64_t sum = 0;
  long stretch = repeats(SURVIVOR_WAVES - 1), wave = 0;
  for (int checkpoint = 1; checkpoint <= CHECKPOINTS; checkpoint++) {
    double total = 0;
    for (; wave < checkpoint * stretch; wave++) {
      Link **kept = &survivors[wave % SURVIVOR_WAVES];
      sum += release_list(kept);
      Link *doomed = allocate_wave(&rng, 5 + wave * 7 % 11, kept);
      total += resident_mib();
      sum += release_list(&doomed);
    }
    char label[32];
    snprintf(label, sizeof label, "quarter %d", checkpoint);
    figure(label, total / stretch, "MiB");
  }
  for (int i = 0; i < SURVIVOR_WAVES; i++) sum += release_list(&survivors[i]);
  sum += tick_over_for_2_seconds(rng);
  figure("2 s after the last free", resident_mib(), "MiB");
  return sum;
}

MAIN({"waves", waves})
