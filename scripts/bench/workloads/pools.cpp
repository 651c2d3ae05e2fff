// A million small objects that die together: malloc and free, and three ways to free them at once.
//
// Each is used as its manual suggests, and takes its memory from the allocator under test.
#include <obstack.h>

#include <algorithm>
#include <memory_resource>
#include <utility>

#include "../../../include/kerf.hpp"
#include "workload.h"

#pragma weak kerf_pool_create
#pragma weak kerf_pool_alloc
#pragma weak kerf_pool_alloc_aligned
#pragma weak kerf_pool_reset
#pragma weak kerf_pool_destroy

#define obstack_chunk_alloc malloc
#define obstack_chunk_free free

enum { OBJECTS = 1000000, SIZES = 4096 };

struct Object {
  Object *older;
  uint64_t size;
};

// Reports the median round. `finish` gets the newest object, and frees them all.
template <typename Allocate, typename Finish> static uint64_t rounds(Rng rng, Allocate allocate, Finish finish) {
  uint8_t sizes[SIZES];
  for (uint8_t &size : sizes) size = sizeof(Object) + 8 * below(&rng, 7);
  uint64_t sum = 0, times[21];
  for (uint64_t &time : times) {
    uint64_t start = get_cpu_ns();
    Object *newest = nullptr;
    for (size_t i = 0; i < OBJECTS; i++) newest = new (allocate(sizes[i % SIZES])) Object{newest, sizes[i % SIZES]};
    __asm__ volatile("" : : "r"(newest) : "memory");
    sum += newest->size + newest->older->size;
    finish(newest);
    time = get_cpu_ns() - start;
  }
  std::sort(std::begin(times), std::end(times));
  figure("", double(times[COUNT(times) / 2]) / OBJECTS, "ns");
  return sum;
}

static uint64_t with_malloc(Rng rng) {
  return rounds(rng, [](size_t size) { return malloc(size); }, [](Object *object) {
    while (object) free(std::exchange(object, object->older));
  });
}

static uint64_t with_obstack(Rng rng) {
  obstack stack;
  obstack_init(&stack);
  void *mark = obstack_alloc(&stack, 0);
  return rounds(rng, [&](size_t size) { return obstack_alloc(&stack, size); }, [&](Object *) { obstack_free(&stack, mark); });
}

template <typename Resource> static uint64_t with_resource(Rng rng) {
  Resource resource;
  return rounds(rng, [&](size_t size) { return resource.allocate(size); }, [&](Object *) { resource.release(); });
}

static uint64_t with_pool(Rng rng) {
  KERF_AUTO_POOL kerf_pool *pool = kerf_pool_create();
  return rounds(rng, [=](size_t size) { return kerf_pool_alloc(pool, size); }, [=](Object *) { kerf_pool_reset(pool); });
}

MAIN({"malloc-free", with_malloc}, {"obstack", with_obstack},
     {"monotonic", with_resource<std::pmr::monotonic_buffer_resource>}, {"kerf-pool", with_pool},
     {"kerf-resource", with_resource<kerf::pool_resource>})
