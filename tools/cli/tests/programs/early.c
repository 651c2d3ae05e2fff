// A library whose constructor has a bug.
#include <stdlib.h>

static char *volatile block;
volatile char seen;

__attribute__((constructor)) static void early(void) {
  free(block = malloc(9));
  seen = *block;
}
