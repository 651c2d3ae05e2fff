#include <stdlib.h>

void *volatile last;

static void lose_a_block(void) { last = malloc(4321); }

int main(void) {
  for (int i = 0; i < 10; i++) lose_a_block();
  return 0;
}
