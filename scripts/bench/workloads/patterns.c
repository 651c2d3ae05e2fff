// Allocator-bound workloads on one thread.
#include "workload.h"

static uint64_t one_size(Rng rng) {
  size_t size = 32 + below(&rng, 8);
  uint64_t sum = 0;
  for (long steps = repeats(30000000); steps--;) sum += release(stamped(size));
  return sum;
}

static uint64_t temporaries(Rng rng) { return churn(rng, 8, repeats(15000000), 3, 8); }
static uint64_t churn_small(Rng rng) { return churn(rng, 200000, repeats(4000000), 3, 10); }
static uint64_t churn_medium(Rng rng) { return churn(rng, 5000, repeats(2500000), 10, 16); }

static uint64_t batches(Rng rng) {
  uint64_t *batch[2000], sum = 0;
  for (long rounds = repeats(7500); rounds--;) {
    size_t size = log_size(&rng, 3, 9);
    for (int i = 0; i < 2000; i++) batch[i] = stamped(size);
    for (int i = 0; i < 2000; i++) sum += release(batch[i]);
  }
  return sum;
}

typedef struct Node {
  struct Node *left, *right;
  uint64_t key;
} Node;

static Node *grow_tree(Rng *rng, int depth) {
  Node *node = malloc(sizeof *node + 8 * below(rng, 6));
  node->key = depth;
  node->left = depth ? grow_tree(rng, depth - 1) : NULL;
  node->right = depth ? grow_tree(rng, depth - 1) : NULL;
  return node;
}

static uint64_t fell_tree(Node *node) {
  if (!node) return 0;
  uint64_t sum = node->key + fell_tree(node->left) + fell_tree(node->right);
  free(node);
  return sum;
}

static uint64_t trees(Rng rng) {
  uint64_t sum = 0;
  for (long round = 0; round < repeats(9); round++) sum += fell_tree(grow_tree(&rng, 16 + round % 5));
  return sum;
}

// Builds and walks lists in a heap that random frees have left full of holes.
static uint64_t aged_heap(Rng rng) {
  enum { LIVE = 1000000 };
  uint64_t **set = calloc(LIVE, sizeof *set), sum = 0;
  for (int i = 0; i < LIVE; i++) set[i] = stamped(24 + 8 * below(&rng, 8));
  for (int i = 0; i < LIVE; i++) {
    uint32_t at = below(&rng, LIVE);
    sum += release(set[at]);
    set[at] = NULL;
  }
  for (long rounds = repeats(4); rounds--;) {
    Node *head = NULL;
    for (int i = 0; i < LIVE / 2; i++) {
      Node *node = malloc(24 + 8 * below(&rng, 8));
      *node = (Node){.left = head, .key = i};
      head = node;
    }
    for (int pass = 0; pass < 3; pass++)
      for (Node *node = head; node; node = node->left) sum += node->key;
    for (Node *next; head; head = next) {
      next = head->left;
      free(head);
    }
  }
  return sum;
}

// Frees a big structure in an order unrelated to the one it was built in.
static uint64_t teardown(Rng rng) {
  enum { LIVE = 1000000 };
  uint64_t **set = calloc(LIVE, sizeof *set), sum = 0;
  for (long rounds = repeats(1); rounds--;) {
    for (uint32_t i = 0; i < LIVE; i++) {
      uint32_t at = below(&rng, i + 1);
      set[i] = set[at];
      set[at] = stamped(log_size(&rng, 4, 8));
    }
    for (int i = 0; i < LIVE; i++) sum += release(set[i]);
  }
  return sum;
}

// Many buffers, each appended to by realloc until it reaches its own final size.
static uint64_t append(Rng rng) {
  struct {
    char *text;
    size_t size, goal;
  } buffers[64] = {0};
  uint64_t sum = 0;
  for (long steps = repeats(7500000); steps--;) {
    uint32_t at = below(&rng, 64), extra = 1 + below(&rng, 200);
    if (buffers[at].size >= buffers[at].goal) {
      sum += buffers[at].size ? buffers[at].text[buffers[at].size - 1] : 0;
      free(buffers[at].text);
      buffers[at].text = NULL;
      buffers[at].size = 0;
      buffers[at].goal = log_size(&rng, 6, 16);
    }
    buffers[at].text = realloc(buffers[at].text, buffers[at].size += extra);
    buffers[at].text[buffers[at].size - 1] = (char)(extra & 63);
  }
  return sum;
}

// One vector grown by half each time, to some hundreds of megabytes.
static uint64_t grow_vector(Rng rng) {
  uint64_t sum = 0;
  for (long rounds = repeats(1); rounds--;) {
    char *vector = NULL;
    for (size_t had = 0, size = 4096 + below(&rng, 64); size < 300u << 20; had = size, size += size / 2) {
      vector = realloc(vector, size);
      touch_pages(vector, had, size);
      sum += vector[0];
    }
    free(vector);
  }
  return sum;
}

static uint64_t large_buffers(Rng rng) {
  char *set[16] = {0};
  uint64_t sum = 0;
  for (long steps = repeats(1000); steps--;) {
    uint32_t at = below(&rng, 16);
    size_t size = log_size(&rng, 17, 25);
    free(set[at]);
    touch_pages(set[at] = malloc(size), 0, size);
    sum += set[at][0];
  }
  return sum;
}

static uint64_t zeroed(Rng rng) {
  char *set[1000] = {0};
  uint64_t sum = 0;
  for (long step = repeats(1500000); step--;) {
    uint32_t at = below(&rng, 1000);
    size_t size = log_size(&rng, 4, step % 64 ? 12 : 19);
    free(set[at]);
    set[at] = calloc(1, size);
    sum += ++set[at][below(&rng, size)];
  }
  return sum;
}

static uint64_t aligned(Rng rng) {
  void *set[4000] = {0};
  uint64_t sum = 0;
  for (long step = repeats(3000000); step--;) {
    uint32_t at = below(&rng, 4000);
    sum += release(set[at]);
    if (posix_memalign(&set[at], step % 16 ? 64 : 4096, log_size(&rng, 5, 12))) abort();
    *(uint64_t *)set[at] = at;
  }
  return sum;
}

MAIN({"one-size", one_size}, {"temporaries", temporaries}, {"batches", batches}, {"churn-small", churn_small},
     {"churn-medium", churn_medium}, {"trees", trees}, {"aged-heap", aged_heap}, {"teardown", teardown},
     {"append", append}, {"grow-vector", grow_vector}, {"large-buffers", large_buffers}, {"zeroed", zeroed},
     {"aligned", aligned})
