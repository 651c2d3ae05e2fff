/* The start of a process: calls before any constructor, and the state that main finds. */
#include "test.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <fenv.h>
#include <sys/prctl.h>

static void *early_blocks[COUNT(TIER_SIZES)];

static void allocate_early(void) {
    for (size_t i = 0; i < COUNT(early_blocks); i++)
        early_blocks[i] = memset(i % 2 ? calloc(1, TIER_SIZES[i]) : memalign(64, TIER_SIZES[i]), 7, 24);
    use_heap();
    run_in_thread(use_heap);
    run_in_child(use_heap);
}

CASE(blocks_from_before_constructors, .early = allocate_early) {
    FOR_EACH(block, early_blocks) {
        void *moved = realloc(*block, 60000);
        CHECK(moved && all_bytes_are(moved, 24, 7));
        free(moved);
    }
}

static void do_nothing(void) {
}

/* The first three outgrow a static table inside libc, which then allocates under its own lock. */
static void through_atexit(void) {
    for (int i = 0; i < 200; i++)
        CHECK(atexit(do_nothing) == 0);
}

static void through_atfork(void) {
    for (int i = 0; i < 200; i++)
        CHECK(pthread_atfork(do_nothing, do_nothing, do_nothing) == 0);
}

static void through_setspecific(void) {
    pthread_key_t key;
    for (int i = 0; i < 100; i++) /* musl has 128, and glibc's static table 32 */
        CHECK(pthread_key_create(&key, NULL) == 0);
    CHECK(pthread_setspecific(key, &key) == 0 && pthread_getspecific(key) == &key);
}

static void through_dlsym(void) {
    CHECK(!dlsym(RTLD_DEFAULT, "absent") && dlerror());
}

static void through_control_calls(void) {
    malloc_trim(0);
    COMPARE(mallinfo2().hblks, ==, 0);
    COMPARE(mallopt(M_ARENA_MAX, 4), ==, 1);
}

static void through_another_thread(void) {
    run_in_thread(use_heap);
}

#define FIRST_CALL(route, applies)                                                  \
    CASE(first_call_##route, .ways = applies, .early = route) {                     \
        use_heap();                                                                 \
        run_in_child(through_another_thread);                                       \
    }
FIRST_CALL(through_atexit, 0)
FIRST_CALL(through_atfork, 0)
FIRST_CALL(through_setspecific, 0)
FIRST_CALL(through_dlsym, WITH_LOADER)
FIRST_CALL(through_control_calls, 0)
FIRST_CALL(through_another_thread, 0)

static void clear_errno(void) {
    errno = 0;
}

CASE(errno_is_zero_in_main, .early = clear_errno) {
    COMPARE(errno, ==, 0);
}

CASE(no_environment_at_all, .early = (void (*)(void))clearenv) {
    clearenv();
    run_in_threads(2, use_heap);
}

static struct traces {
    long threads, descriptors, handlers, blocked_signals, huge_pages_off;
} at_start;

static struct traces find_traces(void) {
    struct traces found = {.threads = proc_number("/proc/self/status", "Threads:"),
                           .huge_pages_off = prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0)};
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        found.handlers += sigaction(number, NULL, &action) == 0 && action.sa_handler != SIG_DFL;
        found.blocked_signals += sigismember(&blocked, number);
    }
    for (int descriptor = 0; descriptor < 256; descriptor++)
        found.descriptors += fcntl(descriptor, F_GETFD) >= 0;
    return found;
}

static void note_traces(void) {
    at_start = find_traces();
}

CASE(leaves_no_trace, .early = note_traces) {
    srandom(1);
    long first_random = random();
    srandom(1);
    feclearexcept(FE_ALL_EXCEPT);
    free_pile(pile_up(32 * MIB, 16, 30000));
    settled_growth(16 * MIB);
    struct traces now = find_traces();
    CHECK(memcmp(&now, &at_start, sizeof now) == 0);
    CHECK(getenv("TEST_EMULATOR") || now.threads == 1);
    COMPARE(random(), ==, first_random);
    COMPARE(fetestexcept(FE_ALL_EXCEPT), ==, 0);
}

CASE(a_small_program_stays_small, .not_emulated = QEMU_MEMORY) {
    for (size_t size = 16; size < 4000; size += size / 4)
        filled(size, 1);
    COMPARE(resident_growth(), <, 512 * KIB);
}

/* The bytes of the C library's read-only pages that a program of this system has copies of. */
static long copied_from_libc(const char *program) {
    char line[500];
    long copied = 0, kilobytes;
    bool is_counted = false;
    snprintf(line, sizeof line, "%s /proc/self/smaps", program);
    FILE *maps = popen(line, "r");
    while (fgets(line, sizeof line, maps)) {
        if (strchr(line, '-') && strchr(line, '-') < strchr(line, ' '))
            is_counted = strstr(line, "/libc.so") && strstr(line, "p 00000000 ");
        else if (is_counted && sscanf(line, "Anonymous: %ld", &kilobytes) == 1)
            copied += kilobytes * KIB;
    }
    COMPARE(pclose(maps), ==, 0);
    return copied;
}

#define SYSTEMS_OWN "the system's programs cannot load this build"

CASE(libc_is_patched_only_for_programs_that_load_more, .ways = PRELOADED, .not_emulated = SYSTEMS_OWN,
     .not_musl = SYSTEMS_OWN) {
    COMPARE(copied_from_libc("cat"), ==, 0);
    COMPARE(copied_from_libc("bash -c 'echo \"$(<$0)\"'"), >, 0);
}
