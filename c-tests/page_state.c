/* Programs that protect, lock, advise or map over the pages of their own blocks. */
#include "test.h"

#include <fcntl.h>

/* Guard pages for coroutine stacks, and code buffers. */
CASE(protected_pages_inside_live_blocks) {
    char *blocks[40];
    for (size_t i = 0; i < COUNT(blocks); i++) {
        size_t size = page_size() << i % 10;
        blocks[i] = memset(valloc(size), 6, size);
        CHECK(mprotect(blocks[i], size, PROT_NONE) == 0);
        free_pile(pile_up(256 * KIB, 16, 30000));
    }
    malloc_trim(0);
    COMPARE(mallinfo2().arena, >, 0);
    for (size_t i = 0; i < COUNT(blocks); i++) {
        size_t size = page_size() << i % 10;
        CHECK(mprotect(blocks[i], size, PROT_READ | PROT_WRITE) == 0 && all_bytes_are(blocks[i], size, 6));
        free(blocks[i]);
    }
}

static char *page_inside(char *block, size_t offset) {
    return (char *)(((uintptr_t)block + offset) & -page_size());
}

/* mremap refuses a range that is no longer one mapping. */
CASE(realloc_of_a_block_with_mixed_advice) {
    for (size_t size = MIB; size <= 36 * MIB; size *= 6) {
        char *block = filled(size, 8);
        CHECK(madvise(page_inside(block, size / 2), page_size(), MADV_DONTDUMP) == 0);
        block = realloc(block, 3 * size);
        CHECK(block && all_bytes_are(block, size, 8));
        free(block);
    }
}

/* On glibc such a block's pages are unmapped, so programs forget to lift the protection. */
CASE(freeing_a_huge_block_with_a_guard_page) {
    for (int round = 0; round < 3; round++) {
        char *stack = filled(33 * MIB, 1);
        CHECK(mprotect(page_inside(stack, 2 * page_size()), page_size(), PROT_NONE) == 0);
        free(stack);
    }
}

static char *reused;

static void check_reused_block(void) {
    CHECK(all_bytes_are(reused, 33 * MIB, 2));
}

/* RDMA libraries and key stores advise their buffers so, and count on free to unmap them. */
CASE(advice_ends_with_a_mapped_block, .not_emulated = "qemu ignores this advice") {
    for (size_t size = MIB; size <= 36 * MIB; size *= 6)
        for (int round = 0; round < 3; round++) {
            char *buffer = filled(size, 1);
            CHECK(madvise(page_inside(buffer, size / 2), page_size(), MADV_DONTFORK) == 0);
            free(buffer);
        }
    reused = filled(33 * MIB, 2);
    run_in_child(check_reused_block);
}

/* A reader trims its buffer to what came, and neither that nor freeing it raises the threshold. */
CASE(protection_ends_with_a_trimmed_block) {
    enum { ROUNDS = 3 * 3 * 2, SIZE = 250 * KIB };
    static const size_t kept[] = {100, SIZE / 4, SIZE / 2};
    for (int round = 0; round < ROUNDS; round++) {
        size_t size = round % 2 ? SIZE : 8 * SIZE, len = kept[round / 2 % 3];
        char *block = filled(size, 1), *last = page_inside(block, size - 1);
        char *first = round < ROUNDS / 3 ? last : page_inside(block, 2 * page_size());
        if (round < ROUNDS / 3 * 2)
            CHECK(mprotect(first, last + page_size() - first, PROT_READ) == 0);
        CHECK((block = realloc(block, len)) && all_bytes_are(block, len, 1));
        if (len > 3 * page_size())
            CHECK(mprotect(page_inside(block, len - 1), page_size(), PROT_NONE) == 0);
        free(block);
    }
}

#define HUGE_BLOCK (37 * MIB)

/* Only the ends are written, which is enough to tell whose pages they are. */
static char *take_huge_block(size_t size) {
    char *block = malloc(size);
    CHECK(block);
    memset(block, 7, MIB);
    memset(block + size - MIB, 7, MIB);
    return block;
}

/* Whether the kernel shows a flag, such as " dd", for any mapping of a block. */
static bool has_flag(const char *block, size_t size, const char *flag) {
    static char maps[256 * KIB];
    int file = open("/proc/self/smaps", O_RDONLY);
    size_t length = 0;
    for (ssize_t more; (more = read(file, maps + length, sizeof maps - 1 - length)) > 0;)
        length += more;
    maps[length] = 0;
    close(file);
    bool is_inside = false;
    for (char *line = strtok(maps, "\n"); line; line = strtok(NULL, "\n")) {
        uintptr_t start, end;
        if (sscanf(line, "%lx-%lx ", &start, &end) == 2)
            is_inside = start < (uintptr_t)block + size && (uintptr_t)block < end;
        else if (is_inside && strstr(line, "VmFlags:") && strstr(line, flag))
            return true;
    }
    return false;
}

/* A program that rounds by adding a page goes one page too far. */
CASE(advice_that_overshoots_ends_too, .ways = PRELOADED, .not_emulated = "qemu does not show a mapping's flags") {
    enum { SIZE = 200000 };
    if (page_size() > 4096)
        skip("the page after the block may be another's");
    char *buffer = filled(SIZE, 1);
    CHECK(madvise(page_inside(buffer, 0), SIZE + page_size(), MADV_DONTDUMP) == 0);
    free(buffer);
    CHECK(!has_flag(buffer, SIZE, " dd"));
}

/* Loops over a block, has `change` do something to part of one or to every
 * page of it, and then has `check` look at the next. */
static void check_nothing_survives(void (*change)(char *, size_t), void (*check)(char *, size_t)) {
    enum { ONE_PAGE, EVERY_PAGE, THEN_SHRUNK_A_LITTLE, THEN_HALVED, KINDS };
    for (int kind = 0; kind < KINDS; kind++) {
        size_t size = kind == THEN_HALVED ? 2 * HUGE_BLOCK : HUGE_BLOCK + MIB;
        for (int round = 0; round < 4; round++)
            free(take_huge_block(size));
        context("kind %d", kind);
        char *block = take_huge_block(size), *first = page_inside(block, 0);
        if (kind == ONE_PAGE)
            change(page_inside(block, size / 3), page_size());
        else
            change(first, page_inside(block, size - 1) + page_size() - first);
        free(kind >= THEN_SHRUNK_A_LITTLE ? realloc(block, HUGE_BLOCK) : block);
        block = malloc(HUGE_BLOCK);
        check(block, HUGE_BLOCK);
        free(block);
    }
}

#define IN_A_LOOP .ways = PRELOADED, .not_emulated = "qemu does not show a mapping's flags"

static void keep_from_dumps(char *pages, size_t length) {
    CHECK(madvise(pages, length, MADV_DONTDUMP) == 0);
    CHECK(has_flag(pages, length, " dd"));
}

static void check_is_dumped(char *block, size_t size) {
    CHECK(!has_flag(block, size, " dd"));
}

CASE(advice_ends_with_a_looped_block, IN_A_LOOP) {
    check_nothing_survives(keep_from_dumps, check_is_dumped);
}

static void lock(char *pages, size_t length) {
    if (mlock(pages, length) != 0)
        skip("this user may not lock that much");
}

static void check_nothing_is_locked(char *block __attribute__((unused)), size_t size __attribute__((unused))) {
    COMPARE(proc_number("/proc/self/status", "VmLck:"), ==, 0);
}

CASE(lock_ends_with_a_looped_block, IN_A_LOOP) {
    check_nothing_survives(lock, check_nothing_is_locked);
}

/* The heap needs its header, so a guard never covers the first page. */
static char *past_the_header(char *pages, size_t length) {
    return length == page_size() ? pages : pages + page_size();
}

static void protect(char *pages, size_t length) {
    CHECK(mprotect(past_the_header(pages, length), page_size(), PROT_NONE) == 0);
}

static void write_all(char *block, size_t size) {
    memset(block, 9, size);
}

CASE(protection_ends_with_a_looped_block, IN_A_LOOP) {
    check_nothing_survives(protect, write_all);
}

static void install_guard(char *pages, size_t length) {
    enum { GUARD_INSTALL = 102 }; /* MADV_GUARD_INSTALL, from Linux 6.13 */
    if (madvise(past_the_header(pages, length), page_size(), GUARD_INSTALL) != 0)
        skip("this kernel has no guard regions");
}

CASE(guard_region_ends_with_a_looped_block, IN_A_LOOP) {
    check_nothing_survives(install_guard, write_all);
}

static int file;
static size_t file_length;

/* The file gets what the pages held, so the header stays as it was. */
static void map_file_over(char *pages, size_t length) {
    file = memfd_create("data", 0);
    file_length = length;
    CHECK(write(file, pages, page_size()) > 0 && ftruncate(file, length) == 0);
    CHECK(mmap(pages, length, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == pages);
}

static void check_file_is_left_alone(char *block, size_t size) {
    char byte;
    write_all(block, size);
    CHECK(pread(file, &byte, 1, file_length / 3) == 1 && byte != 9);
    CHECK(!has_flag(block, size, " sh"));
    close(file);
}

CASE(file_ends_with_a_looped_block, IN_A_LOOP) {
    check_nothing_survives(map_file_over, check_file_is_left_alone);
}
