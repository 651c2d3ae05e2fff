/* kerf's own KERF_ variables. */
#include "test.h"

#include <sys/auxv.h>

#define ONE_LINE_NAMING(variable) "kerf: *([!\n])" variable "*([!\n])\n"
#define QEMU_ADVICE "qemu ignores huge-page advice"

static long huge_bytes(void) {
    return proc_number("/proc/self/smaps_rollup", "AnonHugePages:") * KIB;
}

static bool large_heap_gets_huge_pages(void) {
    char *probe = mmap(NULL, 4 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    madvise(probe, 4 * MIB, MADV_HUGEPAGE);
    memset(probe, 1, 4 * MIB);
    long before = huge_bytes();
    if (before == 0)
        skip("this kernel gives no 2 MiB pages");
    pile_up(48 * MIB, 32, 2000);
    return huge_bytes() > before;
}

CASE(huge_pages_by_default, .ways = ON_KERF, .not_emulated = QEMU_ADVICE) {
    CHECK(large_heap_gets_huge_pages());
}

CASE(huge_pages_off, .ways = ON_KERF, .env = "KERF_HUGE_PAGES=0", .not_emulated = QEMU_ADVICE) {
    CHECK(!large_heap_gets_huge_pages());
}

CASE(bad_huge_pages, .ways = ON_KERF, .env = "KERF_HUGE_PAGES=maybe", .prints = ONE_LINE_NAMING("KERF_HUGE_PAGES"),
     .not_emulated = QEMU_ADVICE) {
    CHECK(large_heap_gets_huge_pages());
}

static void spike(void) {
    free_pile(pile_up(32 * MIB, 32, 20000));
}

CASE(no_purge_delay, .ways = ON_KERF, .env = "KERF_PURGE_DELAY_MS=0") {
    spike();
    COMPARE(resident_growth(), <, 12 * MIB);
}

CASE(long_purge_delay, .ways = ON_KERF, .env = "KERF_PURGE_DELAY_MS=600000") {
    spike();
    COMPARE(settled_growth(28 * MIB), >, 28 * MIB);
    malloc_trim(0);
    COMPARE(resident_growth(), <, 4 * MIB);
}

#define BAD_PURGE_DELAY(name, value)                                                      \
    CASE(name##_purge_delay, .ways = ON_KERF, .env = "KERF_PURGE_DELAY_MS=" value,        \
         .prints = ONE_LINE_NAMING("KERF_PURGE_DELAY_MS")) {                              \
        spike();                                                                          \
        COMPARE(settled_growth(12 * MIB), <=, 12 * MIB);                                  \
    }
BAD_PURGE_DELAY(negative, "-1")
BAD_PURGE_DELAY(suffixed, "600000s")
BAD_PURGE_DELAY(overflowing, "99999999999999999999999")
BAD_PURGE_DELAY(two_line, "5\n5")

CASE(statistics_at_exit, .ways = ON_KERF, .env = "KERF_STATS=1", .prints = "main ends\nkerf: *live*resident*") {
    spike();
    say("main ends");
}

CASE(no_statistics, .ways = ON_KERF, .env = "KERF_STATS=0") {
    use_heap();
}

CASE(bad_statistics, .ways = ON_KERF, .env = "KERF_STATS=2", .prints = ONE_LINE_NAMING("KERF_STATS")) {
    use_heap();
}

/* To the kernel and the loader, a real user unlike the effective one is a setuid program. */
static void become_setuid(void) {
    if (geteuid() != 0 || setresuid(65534, -1, -1) != 0)
        skip("only root can start a setuid process without a setuid file");
}

CASE(setuid_ignores_the_environment, .ways = SHARED | ARCHIVE | STATIC | GLIBC, .before_exec = become_setuid,
     .env = "KERF_STATS=1 KERF_HUGE_PAGES=bad MALLOC_PERTURB_=1 MALLOC_MMAP_MAX_=0 "
            "GLIBC_TUNABLES=glibc.malloc.mmap_threshold=16777216",
     .not_emulated = "the loader would drop qemu's own settings") {
    CHECK(getauxval(AT_SECURE));
    char *block = malloc(MIB);
    CHECK(is_mapped(block) && *OPAQUE(block) == 0);
}

#define WITH_BACKGROUND_THREAD .ways = PRELOADED | SHARED, .env = "KERF_BACKGROUND_THREAD=1", .not_emulated = QEMU_MEMORY

static void check_memory_returns_without_calls(void) {
    thin_out(pile_up(32 * MIB, 20000, 40000), 2);
    for (int round = 0; round < 100 && resident_growth() > (long)(22 * MIB); round++)
        usleep(50000);
    COMPARE(resident_growth(), <=, 22 * MIB);
}

static void require_thread_support(void) {
    if (!glibc_at_least(34))
        run_in_thread(use_heap); /* an older glibc has threads only once the program starts one */
}

CASE(background_thread_purges_an_idle_process, WITH_BACKGROUND_THREAD) {
    require_thread_support();
    check_memory_returns_without_calls();
}

CASE(background_thread_survives_fork, WITH_BACKGROUND_THREAD) {
    require_thread_support();
    use_heap();
    run_in_child(check_memory_returns_without_calls);
}

CASE(background_thread_keeps_no_process_alive, WITH_BACKGROUND_THREAD) {
    require_thread_support();
    use_heap();
    COMPARE(proc_number("/proc/self/status", "Threads:"), ==, 2);
    pthread_exit(NULL);
}
