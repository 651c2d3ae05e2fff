// A program with a heap of its own behind the four calls that glibc's manual requires. What the C and
// C++ libraries build on those must use it too.
#include "test.h"

#include <new>

#define REPLACEABLE (PRELOADED | SHARED)

// Its blocks are kerf's, moved along by a header, so that kerf's own calls would stop at them.
constexpr size_t HEADER = 16;
static size_t calls;

static void *after_header(void *start) {
    calls++;
    return start ? static_cast<char *>(start) + HEADER : nullptr;
}

static void *start_of(void *block) {
    return block ? static_cast<char *>(block) - HEADER : nullptr;
}

static size_t with_header(size_t size) {
    return size > SIZE_MAX - HEADER ? SIZE_MAX : size + HEADER;
}

// Weak, so that the ways that link libkerf.a, and have no case here, still link.
[[gnu::weak]] void *malloc(size_t size) noexcept {
    return after_header(__libc_malloc(with_header(size)));
}

[[gnu::weak]] void *calloc(size_t count, size_t size) noexcept {
    return memset(malloc(count * size), 0, count * size);
}

[[gnu::weak]] void *realloc(void *block, size_t size) noexcept {
    return after_header(__libc_realloc(start_of(block), with_header(size)));
}

[[gnu::weak]] void free(void *block) noexcept {
    calls++;
    __libc_free(start_of(block));
}

CASE(reallocarray_and_sized_frees_are_built_on_the_programs, .ways = REPLACEABLE) {
    calls = 0;
    void *block = reallocarray(malloc(8), 40, 8);
    CHECK_REFUSED(reallocarray(OPAQUE(static_cast<char *>(block)), OPAQUE(SIZE_MAX / 2), 3), ENOMEM);
    free_sized(block, 320);
    free_aligned_sized(malloc(64), 16, 64);
    COMPARE(calls, >=, 5);
}

CASE(operators_are_built_on_the_programs, .ways = REPLACEABLE | GLIBC) {
    calls = 0;
    operator delete(operator new(40), 40);
    operator delete[](operator new[](40, std::nothrow));
    COMPARE(calls, ==, 4);
    try {
        fail("new gave %p", operator new(OPAQUE(size_t(1) << 58)));
    } catch (const std::bad_alloc &) {
    }
}
