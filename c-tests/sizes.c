/* Usable sizes and header words, against glibc's rules written out. */
#include "test.h"

static void check_heap_block(void *block, size_t request) {
    if (malloc_usable_size(block) != chunk_size(request) - 8 || header_word(block) != (chunk_size(request) | 1))
        fail("a request for %zu gave %zu/%zu", request, header_word(block), malloc_usable_size(block));
}

static void check_mapped_block(void *block, size_t request) {
    size_t mapping = (chunk_size(request) + 8 + page_size() - 1) & -page_size();
    context("a request for %zu", request);
    COMPARE(malloc_usable_size(block), ==, mapping - (glibc_at_least(43) ? 24 : 16));
    COMPARE(header_word(block), ==, (mapping - (glibc_at_least(43) ? 16 : 0)) | 2);
}

CASE(known_answers) {
    static const struct { size_t request, header, usable; } answers[] = {
        {1, 33, 24}, {24, 33, 24}, {25, 49, 40}, {57, 81, 72}, {100, 113, 104}, {512, 529, 520},
        {1000, 1009, 1000}, {10000, 10017, 10008}, {100000, 100017, 100008}, {1000000, 1003522, 1003504},
        {10000000, 10002434, 10002416}, {100000000, 100003842, 100003824},
    };
    if (page_size() != 4096 || glibc_at_least(43))
        skip("these answers are for 4 KiB pages and glibc up to 2.42");
    FOR_EACH(answer, answers) {
        void *block = malloc(answer->request);
        context("a request for %zu", answer->request);
        COMPARE(header_word(block), ==, answer->header);
        COMPARE(malloc_usable_size(block), ==, answer->usable);
    }
}

CASE(sweep_ends_in_the_heap) {
    for (size_t size = 100000; size < 599999; size++)
        free(malloc(size));
    void *last = malloc(599999);
    COMPARE(header_word(last), ==, 600017);
    COMPARE(malloc_usable_size(last), ==, 600008);
}

CASE(every_heap_size_follows_the_formula, .ways = ON_KERF) {
    for (size_t size = 0; size <= 131048; size++) {
        void *block = malloc(size);
        check_heap_block(block, size);
        free(block);
    }
}

static void churn_and_check_sizes(void) {
    void *blocks[500] = {0};
    uint64_t seed = 1;
    for (int step = 0; step < 30000; step++) {
        void **slot = &blocks[random_below(&seed, COUNT(blocks))];
        size_t size = random_size(&seed, 16);
        if (step % 3 == 0) {
            *slot = realloc(*slot, size);
        } else {
            free(*slot);
            *slot = step % 3 == 1 ? calloc(size, 1) : memalign(16 << step % 8, size);
        }
        check_heap_block(*slot, size);
    }
}

CASE(history_does_not_change_sizes, .ways = ON_KERF) {
    churn_and_check_sizes();
    run_in_thread(churn_and_check_sizes);
}

CASE(mapping_starts_at_the_threshold, .ways = ON_KERF) {
    check_heap_block(malloc(131048), 131048);
    for (size_t size = 131049; size < 40 * MIB; size += size / 7)
        check_mapped_block(malloc(size), size);
    for (size_t size = MIB - 40; size <= MIB; size++)
        check_mapped_block(calloc(1, size), size);
}

CASE(mapped_blocks_start_16_bytes_into_a_page) {
    for (size_t size = 300000; size < 100 * MIB; size *= 3) {
        context("a request for %zu", size);
        COMPARE((uintptr_t)malloc(size) % page_size(), ==, 16);
    }
}

CASE(word_before_a_mapped_header_is_the_padding) {
    for (size_t alignment = 16; alignment <= page_size(); alignment *= 4) {
        size_t *block = memalign(alignment, MIB);
        CHECK(is_mapped(block));
        COMPARE(OPAQUE(block)[-2], ==, alignment - 16);
    }
}

CASE(realloc_leaves_the_threshold_alone) {
    for (size_t size = 200000; size < 8 * MIB; size *= 3) {
        CHECK(realloc(malloc(size), 2 * size));
        check_mapped_block(malloc(size), size);
    }
}

static void free_a_mapped_mebibyte(void) {
    void *block = malloc(MIB);
    check_mapped_block(block, MIB);
    free(block);
}

CASE(any_thread_raises_the_threshold) {
    run_in_thread(free_a_mapped_mebibyte);
    check_heap_block(malloc(MIB), MIB);
    check_mapped_block(malloc(2 * MIB), 2 * MIB);
}

CASE(usable_bytes_are_the_programs_own) {
    for (size_t size = 1; size < 3 * MIB; size += 1 + size / 9) {
        char *blocks[24];
        size_t count = size < 64 * KIB ? COUNT(blocks) : 3;
        context("blocks of %zu bytes", size);
        for (size_t i = 0; i < count; i++) {
            blocks[i] = i % 3 ? malloc(size) : memalign(64, size);
            COMPARE(malloc_usable_size(blocks[i]), >=, size);
            memset(blocks[i], i + 1, malloc_usable_size(blocks[i]));
        }
        for (size_t i = 0; i < count; i++) {
            size_t usable = malloc_usable_size(blocks[i]);
            char *grown = realloc(blocks[i], 2 * usable);
            CHECK(all_bytes_are(grown, usable, i + 1));
            free(grown);
        }
    }
}
