/* Allocates while the loader is still relocating it. */
#include <stdlib.h>

static int *early;

static int read_early(void) {
    return *early;
}

static int (*resolve(void))(void) {
    early = malloc(sizeof *early);
    *early = 7;
    return read_early;
}

int answer(void) __attribute__((ifunc("resolve")));

int main(void) {
    int found = answer();
    free(early);
    return found != 7;
}
