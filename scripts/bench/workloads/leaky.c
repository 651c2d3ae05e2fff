// leaky LARGEST: four threads leak 10 GiB in blocks of 16 to LARGEST bytes while 50 MiB stays
// reachable, and check that none of that changes. With -DBOEHM it uses that collector.
#ifdef BOEHM
#define GC_THREADS
#include <gc.h>
#define malloc GC_MALLOC
#endif
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 4, KEPT_MIB = 50, LEAKED_MIB = 10 << 10, SMALLEST = 16 };

static size_t largest;

// A block holds its size, and then the low byte of its place in the table over and over.
static size_t *make(size_t place, uint64_t *state) {
  *state = *state * 6364136223846793005 + 1442695040888963407;
  size_t size = SMALLEST + (*state >> 33) % (largest - SMALLEST + 1);
  size_t *block = malloc(size);
  memset(block, (unsigned char)place, size);
  *block = size;
  return block;
}

static void verify(const size_t *block, size_t place) {
  const unsigned char *bytes = (const unsigned char *)(block + 1);
  size_t size = *block;
  if (size < SMALLEST || size > largest || *bytes != (unsigned char)place ||
      memcmp(bytes, bytes + 1, size - sizeof *block - 1) != 0)
    abort();
}

static void *work(void *seed) {
  uint64_t state = (uintptr_t)seed;
  size_t count = ((size_t)KEPT_MIB << 20) / THREADS / ((SMALLEST + largest) / 2 + sizeof(void *));
  size_t **table = malloc(count * sizeof *table);
  for (size_t place = 0; place < count; place++) table[place] = make(place, &state);
  for (size_t leaked = 0, step = 0; leaked < ((size_t)LEAKED_MIB << 20) / THREADS; step++) {
    size_t place = (state >> 20) % count;
    size_t *block = make(place, &state);
    leaked += *block;
    if (step % 64 == 0) verify(table[place], place), table[place] = block;
  }
  for (size_t place = 0; place < count; place++) verify(table[place], place);
  return NULL;
}

int main(int argc, char **argv) {
  if (argc != 2) return 2;
  largest = strtoul(argv[1], NULL, 10);
#ifdef BOEHM
  GC_INIT();
#endif
  pthread_t threads[THREADS];
  for (uintptr_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, work, (void *)(i + 1));
  for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
  puts("intact");
  return 0;
}
