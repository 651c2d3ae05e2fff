// A library that allocates when it is loaded, and when it is called.
#include <stdlib.h>
#include <string.h>

static void *volatile table;

__attribute__((constructor)) static void plugin_start(void) { table = malloc(3000000); }

void *plugin_grow(void) { return memset(malloc(50000), 0, 1); }
