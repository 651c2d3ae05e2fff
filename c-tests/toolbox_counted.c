/* Counted blocks, weak references and the scope markers. */
#include "toolbox.h"

#include <stdatomic.h>

static atomic_int destroyed;

static void destroy_marked(void *block) {
    CHECK(*(int *)block == 7);
    *(int *)block = 0;
    destroyed++;
}

static int *marked(size_t size) {
    int *block = kerf_rc_alloc(size, destroy_marked);
    CHECK(block && (uintptr_t)block % 16 == 0);
    *block = 7;
    return block;
}

KERF_CASE(the_last_owner_destroys_and_the_last_reference_frees) {
    FOR_EACH(size, TIER_SIZES) {
        size_t before = kerf_stats().live;
        destroyed = 0;
        int *block = marked(*size);
        struct kerf_weak *weak = kerf_rc_weak(block);
        CHECK(kerf_rc_retain(block) == block && kerf_rc_upgrade(weak) == block);
        for (size_t count = 3; count > 0; count--) {
            CHECK(kerf_rc_count(block) == count && destroyed == 0);
            kerf_rc_release(block);
        }
        CHECK(destroyed == 1 && kerf_rc_upgrade(weak) == NULL);
        kerf_rc_drop_weak(weak);
        COMPARE(kerf_stats().live, ==, before);
    }
}

KERF_CASE(null_is_passed_over_and_too_much_is_refused) {
    CHECK(!kerf_rc_retain(NULL) && !kerf_rc_weak(NULL) && !kerf_rc_upgrade(NULL) && !kerf_rc_count(NULL));
    kerf_rc_release(NULL);
    kerf_rc_drop_weak(NULL);
    KERF_AUTO_RC void *empty = kerf_rc_alloc(0, NULL);
    COMPARE(kerf_rc_count(empty), ==, 1);
    CHECK_REFUSED(kerf_rc_alloc(SIZE_MAX - 8, NULL), ENOMEM);
}

static void drop_own_weak_reference(void *block) {
    struct kerf_weak **self = block;
    CHECK(kerf_rc_upgrade(*self) == NULL);
    kerf_rc_drop_weak(*self);
    destroyed++;
}

KERF_CASE(a_destructor_may_drop_a_weak_reference_to_its_block) {
    size_t before = kerf_stats().live;
    struct kerf_weak **block = kerf_rc_alloc(sizeof *block, drop_own_weak_reference);
    *block = kerf_rc_weak(block);
    kerf_rc_release(block);
    CHECK(destroyed == 1 && kerf_stats().live == before);
}

static int *shared[2000];
static struct kerf_weak *watchers[COUNT(shared)];

/* Threads that start later catch up over the dead blocks, so all of them meet at the live edge. */
static void upgrade_while_one_releases(void) {
    for (size_t i = 0; i < COUNT(shared); i++)
        for (int turn = 0, *block; (block = kerf_rc_upgrade(watchers[i])); turn++) {
            CHECK(*block == 7);
            kerf_rc_release(kerf_rc_retain(block));
            kerf_rc_release(block);
            if (turn == 100) {
                kerf_rc_release(__atomic_exchange_n(&shared[i], NULL, __ATOMIC_RELAXED));
                break;
            }
        }
}

KERF_CASE(racing_threads_destroy_each_block_once) {
    for (size_t i = 0; i < COUNT(shared); i++)
        watchers[i] = kerf_rc_weak(shared[i] = marked(sizeof(int)));
    run_in_threads(4, upgrade_while_one_releases);
    COMPARE(destroyed, ==, COUNT(shared));
}

static bool leave_scope(bool early) {
    KERF_AUTO char *const text = strdup("text");
    KERF_AUTO const int *none = NULL;
    KERF_AUTO_RC int *block = marked(100);
    if (early)
        return text && block && !none;
    KERF_AUTO_POOL struct kerf_pool *pool = kerf_pool_create();
    return kerf_pool_alloc(pool, 100);
}

KERF_CASE(marked_variables_go_with_their_scope) {
    size_t before = kerf_stats().live;
    CHECK(leave_scope(true) && leave_scope(false));
    CHECK(destroyed == 2 && kerf_stats().live == before);
}

#define ZERO "the count is already zero"
#define FOREIGN "invalid pointer: not a block from kerf_rc_alloc that is in use"

KERF_CASE(a_released_count_is_named) {
    FOR_EACH(size, TIER_SIZES) {
        context("%zu bytes", *size);
        int *block = marked(*size);
        struct kerf_weak *weak = kerf_rc_weak(block);
        CHECK_STOPS(kerf_rc_drop_weak(weak); kerf_rc_drop_weak(weak), "kerf_rc_drop_weak", "the weak count is already zero");
        kerf_rc_release(block);
        CHECK_STOPS(kerf_rc_release(block), "kerf_rc_release", ZERO);
        CHECK_STOPS(kerf_rc_retain(block), "kerf_rc_retain", ZERO);
        CHECK_STOPS(kerf_rc_weak(block), "kerf_rc_weak", ZERO);
        kerf_rc_drop_weak(weak);
        CHECK_STOPS(kerf_rc_release(block), "kerf_rc_release", "@(" ZERO "|" FOREIGN ")");
        CHECK_STOPS(kerf_rc_upgrade(weak), "kerf_rc_upgrade", "@(" ZERO "|invalid pointer: *)");
    }
}

KERF_CASE(a_foreign_pointer_is_named) {
    int *block = marked(100);
    void *strangers[] = {malloc(100), malloc(MIB), block + 4, block + 1, kerf_rc_weak(block), &block, (void *)32, (void *)-16};
    FOR_EACH(stranger, strangers)
        CHECK_STOPS(kerf_rc_release(*stranger), "kerf_rc_release", FOREIGN);
    CHECK_STOPS(kerf_rc_upgrade((void *)block), "kerf_rc_upgrade", "invalid pointer: not a weak reference *");
    CHECK_STOPS(free(block), "free", "invalid pointer: not the start of a block");
    CHECK_STOPS(((void **)block)[-2] = block; kerf_rc_release(block), "kerf_rc_release", FOREIGN);
}
