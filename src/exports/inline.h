/* What is compiled into the caller. */
#if defined __GNUC__ && !defined KERF_INLINE_H
#define KERF_INLINE_H

/* A variable marked with one of these is freed, released or destroyed when its scope ends. It must
 * be initialised, and may be NULL. */
#define KERF_AUTO __attribute__((__cleanup__(kerf_inline_free)))
#define KERF_AUTO_RC __attribute__((__cleanup__(kerf_inline_release)))
#define KERF_AUTO_POOL __attribute__((__cleanup__(kerf_inline_destroy)))

/* The common case of these two takes no call. The functions exist too, and do the same. */
#define kerf_pool_alloc(...) kerf_inline_alloc(__VA_ARGS__)
#define kerf_pool_alloc_aligned(...) kerf_inline_alloc_aligned(__VA_ARGS__)

/* Nothing below is for calling by name. */

#ifdef __cplusplus
#define KERF_CAST(type, value) reinterpret_cast<type>(value)
#else
#define KERF_CAST(type, value) ((type)(value))
#endif

static __inline__ void *kerf_inline_value(const void *variable) {
    void *value;
    __builtin_memcpy(&value, variable, sizeof value);
    return value;
}

static __inline__ void kerf_inline_free(const void *variable) {
    __builtin_free(kerf_inline_value(variable));
}

static __inline__ void kerf_inline_release(const void *variable) {
    kerf_rc_release(kerf_inline_value(variable));
}

static __inline__ void kerf_inline_destroy(struct kerf_pool *const *variable) {
    kerf_pool_destroy(*variable);
}

/* How every pool starts. The window is the free part of a segment; its floor is a multiple of 16. */
struct kerf_inline_window {
    size_t others[3];
    char *top, *floor;
};

/* Takes an object from the top of the window if it fits, and says whether it did. */
static __inline__ int kerf_inline_take(struct kerf_pool *pool, size_t size, size_t alignment, void **object) {
    struct kerf_inline_window *window = KERF_CAST(struct kerf_inline_window *, pool);
    size_t top = KERF_CAST(size_t, window->top), bottom = KERF_CAST(size_t, window->floor);
    size_t start = (top - size) & (0 - alignment);
    if (__builtin_expect(size - 1 >= top - bottom || (alignment > 16 && start < bottom), 0))
        return 0;
    *object = window->top = KERF_CAST(char *, start);
    return 1;
}

static __inline__ void *kerf_inline_alloc(struct kerf_pool *pool, size_t size) {
    void *object;
    return kerf_inline_take(pool, size, 16, &object) ? object : (kerf_pool_alloc)(pool, size);
}

static __inline__ void *kerf_inline_alloc_aligned(struct kerf_pool *pool, size_t size, size_t alignment) {
    void *object;
    int is_power_of_two = (alignment ^ (alignment - 1)) > alignment - 1;
    return is_power_of_two && kerf_inline_take(pool, size, alignment, &object)
               ? object
               : (kerf_pool_alloc_aligned)(pool, size, alignment);
}

#undef KERF_CAST
#endif
