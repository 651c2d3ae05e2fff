/* glibc's size rules, and blocks whose contents are checked. */
#include "../test.h"

#ifdef __GLIBC__
#include <gnu/libc-version.h>
#else
#define gnu_get_libc_version() "2.38"
#endif

size_t page_size(void) {
    return getpagesize();
}

bool glibc_at_least(int minor_version) {
    return atoi(strchr(gnu_get_libc_version(), '.') + 1) >= minor_version;
}

size_t chunk_size(size_t request) {
    size_t padded = (request + 23) & ~(size_t)15;
    return padded < 32 ? 32 : padded;
}

size_t header_word(const void *block) {
    return ((const size_t *)block)[-1];
}

bool is_mapped(const void *block) {
    return header_word(block) & 2;
}

/* SplitMix64. */
size_t random_below(uint64_t *state, size_t bound) {
    uint64_t bits = *state += 0x9e3779b97f4a7c15;
    bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
    bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
    return (bits ^ bits >> 31) % bound;
}

size_t random_size(uint64_t *state, unsigned max_log2) {
    return 1 + random_below(state, (size_t)16 << random_below(state, max_log2 - 3));
}

void *filled(size_t size, int byte) {
    void *block = malloc(size);
    if (!block || (uintptr_t)block % 16)
        fail("malloc(%zu) gave %p", size, block);
    return memset(block, byte, size);
}

bool all_bytes_are(const void *block, size_t size, int byte) {
    const unsigned char *bytes = block;
    return size == 0 || (bytes[size - 1] == (unsigned char)byte && memcmp(bytes, bytes + 1, size - 1) == 0);
}

void use_heap(void) {
    static const size_t sizes[] = {1, 24, 100, 700, 1500, 5000, 20000, 70000, 300000};
    void *blocks[COUNT(sizes)];
    for (size_t i = 0; i < COUNT(sizes); i++)
        blocks[i] = filled(sizes[i], i + 1);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        void *zeros = calloc(1, sizes[i]), *aligned = memalign(256, sizes[i]);
        CHECK(zeros && all_bytes_are(zeros, sizes[i], 0));
        CHECK(aligned && (uintptr_t)aligned % 256 == 0);
        void *grown = realloc(blocks[i], 7 * sizes[i]);
        CHECK(grown && all_bytes_are(grown, sizes[i], i + 1));
        free(zeros);
        free(aligned);
        free(grown);
    }
}

/* Piles up the wanted bytes, or as many as malloc gives, and says how many that was. */
static struct pile *pile_up_to(size_t wanted, size_t smallest, size_t largest, size_t *bytes) {
    uint64_t seed = smallest;
    struct pile *top = NULL;
    for (*bytes = 0; *bytes < wanted; *bytes += top->size) {
        size_t size = smallest + random_below(&seed, largest - smallest + 1);
        errno = 0;
        struct pile *block = malloc(size);
        if (!block) {
            COMPARE(errno, ==, ENOMEM);
            break;
        }
        memset(block, size | 1, size);
        *block = (struct pile){top, size};
        top = block;
    }
    return top;
}

struct pile *pile_up(size_t bytes, size_t smallest, size_t largest) {
    size_t allocated;
    struct pile *pile = pile_up_to(bytes, smallest, largest, &allocated);
    COMPARE(allocated, >=, bytes);
    return pile;
}

struct pile *pile_up_until_refused(size_t smallest, size_t largest, size_t *bytes) {
    struct pile *pile = pile_up_to(1024 * MIB, smallest, largest, bytes);
    COMPARE(*bytes, <, 1024 * MIB);
    return pile;
}

struct pile *thin_out(struct pile *pile, size_t keep_one_in) {
    struct pile *survivors = NULL;
    for (size_t position = 1; pile; position++) {
        struct pile *block = pile;
        pile = block->next;
        CHECK(all_bytes_are(block + 1, block->size - sizeof *block, block->size | 1));
        if (position % keep_one_in == 0) {
            block->next = survivors;
            survivors = block;
        } else {
            free(block);
        }
    }
    return survivors;
}

void free_pile(struct pile *pile) {
    thin_out(pile, SIZE_MAX);
}
