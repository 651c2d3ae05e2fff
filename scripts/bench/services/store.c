// store store SEED LENGTH: sixteen threads write, read and scan one RocksDB, while it flushes and compacts.
#include <rocksdb/c.h>

#include "../workloads/workload.h"

enum { THREADS = 16, KEYS_EACH = 8000, LONGEST_OCTAVE = 13 };

static rocksdb_t *database;

typedef struct {
  Rng rng;
  unsigned number;
  uint64_t bytes_read;
} Worker;

static void check(const char *error) {
  if (!error) return;
  fprintf(stderr, "rocksdb: %s\n", error);
  exit(1);
}

// Each worker has keys of its own, so what it reads does not depend on the order of the threads.
static void *work(void *argument) {
  Worker *worker = argument;
  rocksdb_readoptions_t *reading = rocksdb_readoptions_create();
  rocksdb_writeoptions_t *writing = rocksdb_writeoptions_create();
  rocksdb_writeoptions_disable_WAL(writing, 1);
  char value[1 << LONGEST_OCTAVE], key[32], *error = NULL;
  for (size_t at = 0; at < sizeof value; at++) value[at] = 'a' + below(&worker->rng, 16);
  for (long step = repeats(20000); step--; check(error)) {
    size_t key_length = sprintf(key, "%05u/%02u", below(&worker->rng, KEYS_EACH), worker->number), found = 0;
    uint32_t choice = below(&worker->rng, 100);
    if (choice < 50) {
      rocksdb_put(database, writing, key, key_length, value, log_size(&worker->rng, 6, LONGEST_OCTAVE), &error);
    } else if (choice < 98) {
      rocksdb_free(rocksdb_get(database, reading, key, key_length, &found, &error));
      worker->bytes_read += found;
    } else {
      rocksdb_iterator_t *scan = rocksdb_create_iterator(database, reading);
      rocksdb_iter_seek(scan, key, key_length);
      for (int row = 0; row < 50 && rocksdb_iter_valid(scan); row++) rocksdb_iter_next(scan);
      rocksdb_iter_get_error(scan, &error);
      rocksdb_iter_destroy(scan);
    }
  }
  rocksdb_readoptions_destroy(reading);
  rocksdb_writeoptions_destroy(writing);
  return NULL;
}

static uint64_t store(Rng rng) {
  rocksdb_block_based_table_options_t *tables = rocksdb_block_based_options_create();
  rocksdb_block_based_options_set_block_cache(tables, rocksdb_cache_create_lru(64 << 20));
  rocksdb_options_t *options = rocksdb_options_create();
  rocksdb_options_set_block_based_table_factory(options, tables);
  rocksdb_options_set_create_if_missing(options, 1);
  rocksdb_options_set_write_buffer_size(options, 16 << 20);
  rocksdb_options_set_max_background_jobs(options, 4);
  char *error = NULL;
  database = rocksdb_open(options, "data", &error);
  check(error);

  Worker workers[THREADS];
  pthread_t threads[THREADS];
  for (unsigned n = 0; n < THREADS; n++) {
    workers[n] = (Worker){.rng = rng * THREADS + n, .number = n};
    threads[n] = spawn(work, &workers[n]);
  }
  uint64_t bytes_read = 0;
  for (unsigned n = 0; n < THREADS; n++) {
    pthread_join(threads[n], NULL);
    bytes_read += workers[n].bytes_read;
  }
  printf("%" PRIu64 "\nidle\n", bytes_read);
  fflush(stdout);
  getchar();
  rocksdb_close(database);
  return bytes_read;
}

MAIN({"store", store})
