/* Commits the one error with a pool or a counted block that its argument names, or none. */
#include <kerf.h>
#include <stdlib.h>
#include <string.h>

struct link {
    struct link *other;
};

/* Still in use at exit. */
struct kerf_pool *lasting_pool;
void *lasting_block;
struct kerf_weak *lasting_weak;

static void release_other(void *block) {
    kerf_rc_release(((struct link *)block)->other);
}

static void drop_a_pair(int is_a_cycle) {
    struct link *one = kerf_rc_alloc(sizeof *one, release_other), *two = kerf_rc_alloc(sizeof *two, release_other);
    one->other = two;
    two->other = is_a_cycle ? kerf_rc_retain(one) : NULL;
    kerf_rc_release(one);
}

static void use_pool(struct kerf_pool *pool, int is_fixed, const char *error) {
    char *objects[100];
    for (int i = 0; i < 100; i++)
        objects[i] = memset(kerf_pool_alloc(pool, 21), i, 21);
    if (strcmp(error, "overflow") == 0)
        objects[50][21] = 1;
    for (int i = 0; is_fixed && i < 100; i += 3)
        kerf_pool_free(pool, objects[i]);
    if (strcmp(error, "double-free") == 0)
        kerf_pool_free(pool, objects[99]);
    kerf_pool_reset(pool);
    if (strcmp(error, "after-reset") == 0)
        objects[50][0] = 1;
    kerf_pool_destroy(pool);
}

static void keep_some(void) {
    lasting_pool = kerf_pool_create();
    kerf_pool_alloc(lasting_pool, 100);
    lasting_block = kerf_rc_alloc(0, NULL);
    KERF_AUTO_RC void *gone = kerf_rc_alloc(10, NULL);
    lasting_weak = kerf_rc_weak(gone);
}

int main(int count, char **arguments) {
    if (count != 3)
        return 2;
    int is_fixed = strcmp(arguments[1], "fixed") == 0;
    use_pool(is_fixed ? kerf_pool_create_fixed(21, 1) : kerf_pool_create(), is_fixed, arguments[2]);
    drop_a_pair(strcmp(arguments[2], "cycle") == 0);
    keep_some();
    free(kerf_relocate(malloc(100)));
}
