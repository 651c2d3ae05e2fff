// Holds a heap for `kerf stats` to read. It prints its ID, and then kerf_stats() for each line of input.
#define _GNU_SOURCE
#include <kerf.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#pragma weak kerf_stats

enum { THREADS = 64, BLOCKS = 1000 };
static pthread_barrier_t filled;
static atomic_bool stopping;
static int pause_us = 50000;

static size_t size_of_block(int index) {
  return index % 20 == 0 ? 5000 + index * 20 : 16 + index;
}

// Replaces blocks with others of the same size, so the heap is busy and its total steady.
static void *churn(void *is_lasting) {
  uintptr_t *blocks[BLOCKS] = {0};
  // A large block stays: every thread could be waiting to map its next, and the total would dip.
  memset(malloc(300000), 1, 1);
  for (unsigned turn = 0; turn < BLOCKS || (is_lasting && !stopping); turn++) {
    int index = turn * 7 % BLOCKS;
    if (blocks[index] && *blocks[index] != (uintptr_t)blocks[index]) abort();
    free(blocks[index]);
    blocks[index] = malloc(size_of_block(index));
    *blocks[index] = (uintptr_t)blocks[index];
    if (is_lasting && turn == BLOCKS) pthread_barrier_wait(&filled);
    // Leaves the reader some time on a small machine.
    if (turn % 2048 == 2047) usleep(pause_us);
  }
  for (int index = 0; index < BLOCKS; index += 3) free(blocks[index]);
  return NULL;
}

static void *lasting(void *unused) {
  churn(&filled);
  return unused;
}

int main(int count, char **arguments) {
  const char *way = count > 1 ? arguments[1] : "";
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  prctl(PR_SET_NAME, "a\"b\\\n\xff");
  if (count > 2) pause_us = atoi(arguments[2]);
  pthread_t threads[THREADS];
  int started = strcmp(way, "busy") ? 0 : THREADS;
  pthread_barrier_init(&filled, NULL, started + 1);
  for (int i = 0; i < started; i++) pthread_create(&threads[i], NULL, lasting, NULL);
  pthread_barrier_wait(&filled);

  if (!strcmp(way, "idle")) {
    for (int i = 0; i < 5000; i++) memset(malloc(2040), 1, 1);
    pthread_create(&threads[0], NULL, churn, NULL);
    churn(NULL);
    pthread_join(threads[0], NULL);
  } else if (!strcmp(way, "parent") && fork() > 0) {
    wait(NULL);
    return 0;
  }
  prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY);
  char line[128];
  for (int len = sprintf(line, "%d\n", getpid()); write(1, line, len) == len && read(0, line, 1) == 1;) {
    struct kerf_stats now = kerf_stats();
    len = sprintf(line, "%zu %zu %zu %zu\n", now.live, now.idle, now.resident, now.mapped);
  }
  stopping = 1;
  for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
  return 0;
}
