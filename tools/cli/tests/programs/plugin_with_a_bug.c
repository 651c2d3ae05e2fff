#include <stdlib.h>

__attribute__((always_inline)) static inline char *inlined(void) { return malloc(24); }

char *dangling(void) {
  char *volatile block = inlined();
  char *volatile same = block;
  free(block);
  return same;
}
