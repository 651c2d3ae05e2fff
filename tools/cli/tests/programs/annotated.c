// A pool that describes itself by Memcheck's client requests.
#include "cases.h"

#include <valgrind/memcheck.h>

enum { POOL_BYTES = 4096, RED_ZONE_BYTES = 8 };
static char *pool, *volatile kept;

static char *make_item(size_t offset) {
  if (!pool) {
    REQUIRE(RUNNING_ON_VALGRIND);
    pool = hide(malloc(POOL_BYTES));
    VALGRIND_CREATE_MEMPOOL(pool, RED_ZONE_BYTES, 0);
    VALGRIND_MAKE_MEM_NOACCESS(pool, POOL_BYTES);
  }
  VALGRIND_MEMPOOL_ALLOC(pool, pool + offset, 21);
  return kept = memset(pool + offset, 1, 21);
}

CASE(overflow) { memset(make_item(40), 0, 22); }
CASE(read_after_destroy) {
  char copy[21], *item = make_item(40);
  VALGRIND_DESTROY_MEMPOOL(pool);
  memcpy(copy, item, sizeof copy);
}
CASE(write_after_free) {
  char *item = make_item(40);
  VALGRIND_MEMPOOL_FREE(pool, item);
  *hide(item) = 2;
}
CASE(double_free) {
  static char memory[64];
  VALGRIND_MALLOCLIKE_BLOCK(memory + 8, 21, 0, 0);
  VALGRIND_FREELIKE_BLOCK(memory + 8, 0);
  VALGRIND_FREELIKE_BLOCK(memory + 8, 0);
}

CASE(leak) { make_item(40), make_item(80), scrub(); }

CASE(correct) {
  char *item = make_item(40);
  VALGRIND_MEMPOOL_FREE(pool, item);
  VALGRIND_MAKE_MEM_UNDEFINED(item, 8);
  memset(item, 0, 8);
  VALGRIND_MAKE_MEM_NOACCESS(item, 8);
  make_item(48);
  REQUIRE(VALGRIND_MEMPOOL_EXISTS(pool) && !VALGRIND_MEMPOOL_EXISTS(item));
  VALGRIND_DESTROY_MEMPOOL(pool);
  free(pool);
  char *reused = memset(malloc(POOL_BYTES), 0, POOL_BYTES), *padded = hide(malloc(64));
  VALGRIND_MAKE_MEM_DEFINED(padded, 64);
  REQUIRE(write(1, padded, 64) == 64);
  free(reused), free(padded);
}
