// C++ containers, which reach the allocator through new and sized delete.
#include <array>
#include <map>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "workload.h"

template <typename Object> static uint64_t replace_objects(Rng rng) {
  std::array<std::unique_ptr<Object>, 256> objects;
  uint64_t sum = 0;
  for (long steps = repeats(8000000); steps--;) {
    auto &object = objects[below(&rng, objects.size())];
    sum += object ? object->fields[0] : 0;
    object = std::make_unique<Object>();
    object->fields[0] = steps;
  }
  return sum;
}

struct Plain {
  uint64_t fields[5];
};

struct alignas(64) Aligned : Plain {};

static uint64_t ordered_map(Rng rng) {
  std::map<uint32_t, std::string> map;
  for (long steps = repeats(1000000); steps--;) {
    auto [entry, is_new] = map.try_emplace(below(&rng, 20000));
    if (is_new) {
      entry->second.assign(log_size(&rng, 4, 8), 'x');
    } else {
      map.erase(entry);
    }
  }
  return map.size();
}

static uint64_t hash_of_vectors(Rng rng) {
  uint64_t sum = 0;
  for (long rounds = repeats(10); rounds--;) {
    std::unordered_map<uint32_t, std::vector<std::string>> index;
    for (int i = 0; i < 100000; i++) {
      auto &words = index[below(&rng, 20000)];
      words.emplace_back(log_size(&rng, 3, 7), 'x');
    }
    auto copy = index;
    for (auto &[key, words] : copy) sum += key * words.back().size();
  }
  return sum;
}

MAIN({"new-delete", replace_objects<Plain>}, {"aligned-new", replace_objects<Aligned>}, {"map", ordered_map},
     {"hash-of-vectors", hash_of_vectors})
