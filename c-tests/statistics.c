/* mallinfo, malloc_stats, malloc_info and kerf's own figures must describe the real heap. */
#include "test.h"

#define NUMBER "+([0-9])"

static struct pile *held;

static void hold_16_mebibytes(void) {
    held = pile_up(16 * MIB, 300, 20000);
}

CASE(mallinfo2_follows_the_heap) {
    struct mallinfo2 before = mallinfo2();
    run_then_sleep(hold_16_mebibytes);
    void *mapped[] = {malloc(MIB), malloc(40 * MIB)};
    struct mallinfo2 full = mallinfo2();
    COMPARE(full.uordblks - before.uordblks, >=, 16 * MIB);
    COMPARE(full.uordblks - before.uordblks, <, 19 * MIB);
    COMPARE(full.arena, ==, full.uordblks + full.fordblks);
    COMPARE(full.hblks, ==, 2);
    COMPARE(full.hblkhd, ==, 41 * MIB + 2 * page_size());
    COMPARE(full.usmblks, ==, 0);

    struct pile *half = thin_out(held, 2);
    struct mallinfo2 holed = mallinfo2();
    COMPARE(holed.fordblks, >, 6 * MIB);
    COMPARE(holed.ordblks, >, 0);

    free_pile(half);
    FOR_EACH(block, mapped)
        free(*block);
    struct mallinfo2 after = mallinfo2();
    COMPARE(after.uordblks - before.uordblks, <, MIB);
    CHECK(after.hblks == 0 && after.hblkhd == 0);
}

/* Leak tests compare the figure before and after a piece of work. */
CASE(mallinfo2_sees_one_block) {
    use_heap();
    for (size_t size = 2000; size < 120000; size *= 3) {
        size_t before = mallinfo2().uordblks;
        void *block = malloc(size);
        context("a block of %zu bytes", size);
        COMPARE(mallinfo2().uordblks - before, >=, size);
        COMPARE(mallinfo2().uordblks - before, <=, size + size / 4);
        free(block);
        COMPARE(mallinfo2().uordblks, ==, before);
    }
}

CASE(mallinfo_agrees_with_mallinfo2) {
    hold_16_mebibytes();
    filled(20 * MIB, 1);
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
    struct mallinfo narrow = mallinfo();
    struct mallinfo2 wide = mallinfo2();
    COMPARE(narrow.arena, ==, wide.arena);
    COMPARE(narrow.uordblks, ==, wide.uordblks);
    COMPARE(narrow.fordblks, ==, wide.fordblks);
    COMPARE(narrow.hblks, ==, wide.hblks);
    COMPARE(narrow.hblkhd, ==, wide.hblkhd);
}

CASE(mallinfo_wraps) {
    if (!malloc(3072 * MIB))
        skip("the machine is too small");
    COMPARE(mallinfo2().hblkhd, ==, 3072 * MIB + page_size());
    COMPARE(mallinfo().hblkhd, ==, (int)(3072 * MIB + page_size()));
}

static long number_after(const char *text, const char *label) {
    CHECK(strstr(text, label));
    return atol(strstr(text, label) + strlen(label));
}

#define BYTES_LINES "system bytes     = *( )" NUMBER "\nin use bytes     = *( )" NUMBER "\n"

CASE(malloc_stats_has_glibcs_format) {
    run_then_sleep(hold_16_mebibytes);
    void *mapped[] = {malloc(40 * MIB), malloc(40 * MIB)};
    free(mapped[0]);
    const char *report = capture(malloc_stats).output;
    check_matches(report, "+(Arena " NUMBER ":\n" BYTES_LINES ")Total (incl. mmap):\n" BYTES_LINES
                          "max mmap regions =          2\nmax mmap bytes   =   " NUMBER "\n");
    const char *total = strstr(report, "Total");
    long in_use = number_after(total, "in use bytes     =");
    COMPARE(in_use, >=, 56 * MIB);
    COMPARE(in_use, <, 60 * MIB);
    COMPARE(number_after(total, "system bytes     ="), >=, in_use);
    COMPARE(number_after(total, "max mmap bytes   ="), ==, 2 * (40 * MIB + page_size()));
}

#define ELEMENT(name, type) "<" name " type=\"" type "\"+([ a-z=\"0-9])/>\n"
#define SPACE_ELEMENTS \
    ELEMENT("system", "current") ELEMENT("system", "max") ELEMENT("aspace", "total") ELEMENT("aspace", "mprotect")

CASE(malloc_info_has_glibcs_format) {
    char *report;
    size_t length;
    hold_16_mebibytes();
    CHECK(malloc(40 * MIB));
    /* This stream allocates as it is written to. */
    FILE *stream = open_memstream(&report, &length);
    errno = 0;
    CHECK(malloc_info(1, stream) == EINVAL && errno == 0);
    CHECK(malloc_info(0, stream) == 0 && fclose(stream) == 0);
    check_matches(report, "<malloc version=\"1\">\n<heap nr=\"0\">\n<sizes>\n*</sizes>\n"
                          "?(" ELEMENT("total", "fast") ")" ELEMENT("total", "rest") SPACE_ELEMENTS "</heap>\n"
                          "?(" ELEMENT("total", "fast") ")" ELEMENT("total", "rest") ELEMENT("total", "mmap")
                          SPACE_ELEMENTS "</malloc>\n");
    const char *totals = strstr(report, "</heap>");
    COMPARE(number_after(totals, "\"mmap\" count=\"1\" size=\""), ==, 40 * MIB + page_size());
    COMPARE(number_after(totals, "\"current\" size=\""), >=, 16 * MIB);
    COMPARE(number_after(totals, "\"max\" size=\""), >=, number_after(totals, "\"current\" size=\""));
}

static ssize_t allocate_for_each_write(void *cookie, const char *text, size_t length) {
    *(size_t *)cookie += length;
    free(strndup(text, length));
    use_heap();
    return length;
}

CASE(reports_while_threads_allocate) {
    size_t written = 0;
    FILE *stream = fopencookie(&written, "w", (cookie_io_functions_t){.write = allocate_for_each_write});
    setvbuf(stream, NULL, _IOLBF, 0);
    start_busy_threads(2);
    for (int round = 0; round < 3; round++) {
        COMPARE(malloc_info(0, stream), ==, 0);
        struct mallinfo2 info = mallinfo2();
        CHECK(info.uordblks <= info.arena && info.fordblks <= info.arena);
    }
    COMPARE(written, >, 0);
}

CASE(kerf_stats_follow_the_heap, .ways = ON_KERF) {
    run_in_thread(hold_16_mebibytes);
    void *large = filled(16 * MIB, 1);
    struct kerf_stats full = kerf_stats();
    COMPARE(full.live, >=, 32 * MIB);
    COMPARE(full.live, <, 36 * MIB);
    CHECK(full.live <= full.resident && full.resident <= full.mapped);
    COMPARE(labs((long)full.resident - resident_growth()), <, 6 * MIB);

    struct pile *half = thin_out(held, 2);
    COMPARE(kerf_stats().idle, >, 4 * MIB);
    free_pile(half);
    free(large);
    COMPARE(kerf_stats().live, <, MIB);
    malloc_trim(0);
    COMPARE(kerf_stats().idle, <, 2 * MIB);
    COMPARE(kerf_stats().resident, <, 3 * MIB);
}
