/* Makes a fixed row of holes, and prints which of them each of three requests comes from. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum { HOLES = 7, LAST_USED = 5 };
static const size_t sizes[HOLES] = {100, 1500, 5000, 450, 320, 200, 700};
static uintptr_t holes[HOLES];

static int hole_of(void *block) {
    for (int i = 0; i < HOLES; i++)
        if ((uintptr_t)block - holes[i] < sizes[i])
            return i;
    return -1;
}

int main(void) {
    for (int i = 0; i < HOLES; i++) {
        holes[i] = (uintptr_t)malloc(sizes[i]);
        if (!holes[i] || !malloc(1)) /* which keeps the holes apart */
            return 1;
    }
    /* The only hole is taken again, so the last search ended there. */
    free((void *)holes[LAST_USED]);
    if (hole_of(malloc(sizes[LAST_USED])) != LAST_USED)
        return 2;
    for (int i = 0; i < HOLES; i++)
        if (i != LAST_USED)
            free((void *)holes[i]);
    int first = hole_of(malloc(300)), second = hole_of(malloc(600)), third = hole_of(malloc(1000));
    /* Unbuffered, so that printing allocates nothing. */
    return fprintf(stderr, "%d %d %d\n", first, second, third) < 0;
}
