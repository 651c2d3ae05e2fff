/* kerf's own calls. The malloc family is declared in <stdlib.h> and <malloc.h> as usual. */

#ifndef KERF_H
#define KERF_H

/* Generated from src/exports: run `make header` after changing that. */

#include <stddef.h>

#ifdef __cplusplus
#define KERF_NOEXCEPT noexcept
extern "C" {
#else
#define KERF_NOEXCEPT
#endif

/* C23's sized frees, which glibc declares only from 2.43. */
void free_sized(void *block, size_t size) KERF_NOEXCEPT;
void free_aligned_sized(void *block, size_t alignment, size_t size) KERF_NOEXCEPT;

#ifdef __cplusplus
}
#endif

enum kerf_state {
    KERF_USED,
    KERF_FREE,
    // Free, with its whole pages returned to the kernel.
    KERF_PURGED,
};

enum kerf_tier {
    // One of a slab's equal slots.
    KERF_RUN,
    // A boundary-tag chunk.
    KERF_CHUNK,
    // A block with a mapping of its own.
    KERF_MAPPED,
    // No longer reported: free pages are chunks.
    KERF_POOL,
};

// Objects that are freed together. One thread may use a pool at a time.
struct kerf_pool;

// Refers to a counted block without keeping it alive.
struct kerf_weak;

// The heap's memory, in bytes.
struct kerf_stats {
    // In blocks that are in use, with their overhead, or in other threads' caches.
    size_t live;
    // Free, and not yet returned to the kernel.
    size_t idle;
    // Live, idle and the heap's own records. Pages that were never touched count too.
    size_t resident;
    // Address space.
    size_t mapped;
};

struct kerf_block {
    void *address;
    // What malloc_usable_size would say; 0 unless the block is used.
    size_t size;
    // The bytes set aside for it, overhead included.
    size_t room;
    enum kerf_state state;
    enum kerf_tier tier;
    // The number of its arena, or -1.
    int arena;
};

// Returns 0 to go on, and anything else to end the walk.
typedef int (*kerf_visitor)(const struct kerf_block *block, void *context);

// Runs once, in the thread that releases a counted block last.
typedef void (*kerf_destructor)(void *block);

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The library's version, such as "1.2.3".
const char *kerf_version(void) KERF_NOEXCEPT;

// kerf's malloc, even where the process's is another. The four calls below are its companions.
void *kerf_malloc(size_t size) KERF_NOEXCEPT;

void *kerf_calloc(size_t count, size_t size) KERF_NOEXCEPT;

void *kerf_realloc(void *block, size_t size) KERF_NOEXCEPT;

void kerf_free(void *block) KERF_NOEXCEPT;

size_t kerf_malloc_usable_size(void *block) KERF_NOEXCEPT;

struct kerf_stats kerf_stats(void) KERF_NOEXCEPT;

// Visits every block, used or free, in address order. Returns what `visit` returned last, or -1
// with errno set if there is no memory for the walk. `visit` may allocate and free; a block that
// changes during the walk is reported as it was at some moment of it.
int kerf_heap_walk(kerf_visitor visit, void *context) KERF_NOEXCEPT;

// A pool for objects of any size. Like every call here that allocates, it returns NULL with errno
// set to ENOMEM when there is no memory.
struct kerf_pool *kerf_pool_create(void) KERF_NOEXCEPT;

// A pool for objects of one size, which can also be freed singly. Here and below, an alignment
// that is not a power of two gives EINVAL.
struct kerf_pool *kerf_pool_create_fixed(size_t size, size_t alignment) KERF_NOEXCEPT;

// An object aligned to 16 bytes, or as its fixed-size pool's are. Such a pool refuses a larger
// size or alignment than its own with EINVAL.
void *kerf_pool_alloc(struct kerf_pool *pool, size_t size) KERF_NOEXCEPT;

void *kerf_pool_alloc_aligned(struct kerf_pool *pool, size_t size, size_t alignment) KERF_NOEXCEPT;

// Frees one object of a fixed-size pool. NULL is ignored.
void kerf_pool_free(struct kerf_pool *pool, void *object) KERF_NOEXCEPT;

// Frees every object. The pool can be used again.
void kerf_pool_reset(struct kerf_pool *pool) KERF_NOEXCEPT;

// Frees every object and the pool. NULL is ignored.
void kerf_pool_destroy(struct kerf_pool *pool) KERF_NOEXCEPT;

// A block with a count of 1, aligned to 16 bytes. `destructor` may be NULL. Any thread may use a
// reference that it holds, and every call below passes over NULL.
void *kerf_rc_alloc(size_t size, kerf_destructor destructor) KERF_NOEXCEPT;

// Adds one to the count, and returns `block`.
void *kerf_rc_retain(void *block) KERF_NOEXCEPT;

// Takes one from the count. At zero, runs the destructor and frees the block.
void kerf_rc_release(void *block) KERF_NOEXCEPT;

// The count, which other owners may be changing.
size_t kerf_rc_count(const void *block) KERF_NOEXCEPT;

// A new weak reference. The block's memory is kept until the last of these is dropped.
struct kerf_weak *kerf_rc_weak(void *block) KERF_NOEXCEPT;

// The block, retained, or NULL if its count has reached zero.
void *kerf_rc_upgrade(struct kerf_weak *reference) KERF_NOEXCEPT;

void kerf_rc_drop_weak(struct kerf_weak *reference) KERF_NOEXCEPT;

// Moves a block from malloc out of a sparse part of the heap if that helps to release the part,
// and returns where the block now is. Its bytes, size and alignment are kept. It cannot fail, and
// returns NULL only for NULL.
void *kerf_relocate(void *block) KERF_NOEXCEPT;

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* KERF_H */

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
