/* The main function of every test program. It starts each case in a process of its own and judges it.
 *
 *   PROGRAM list WAY        prints the cases that apply
 *   PROGRAM run WAY CASE    exits with 0 (passed), 77 (skipped) or 1
 *   PROGRAM body WAY CASE   is the case itself, with nothing set up: for debuggers
 */
#include "support.h"

#include <libgen.h>
#include <limits.h>
#include <sys/resource.h>
#include <sys/wait.h>

extern const struct test_case *__start_cases[], *__stop_cases[];

static const char *program, *way_name;
static enum way way;
static const struct test_case *current;

static enum way way_named(const char *name) {
    static const char *const names[] = {"preloaded", "shared", "archive", "static", "glibc"};
    for (size_t bit = 0; bit < COUNT(names); bit++)
        if (strcmp(name, names[bit]) == 0)
            return 1 << bit;
    fail("%s is no way to run a test", name);
}

static const struct test_case *case_named(const char *name) {
    for (const struct test_case **test = __start_cases; test < __stop_cases; test++)
        if (strcmp((*test)->name, name) == 0)
            return *test;
    fail("there is no case named %s", name);
}

/* Programs live in BUILD/c-tests/WAY/. */
const char *built(const char *name) {
    static char path[PATH_MAX];
    char copy[PATH_MAX];
    snprintf(copy, sizeof copy, "%s", program);
    snprintf(path, sizeof path, "%s/../../%s", dirname(copy), name);
    return path;
}

/* The loader skips a bad preload and carries on, so no case counts without this proof. */
static void prove_kerf_serves_malloc(void) {
    CHECK(kerf_stats != NULL);
    size_t before = kerf_stats().live;
    char *from_program = malloc(MIB), *from_libc;
    CHECK(from_program && asprintf(&from_libc, "%*s", (int)MIB, "") > 0);
    COMPARE(kerf_stats().live - before, >=, 2 * MIB);
}

static const char *next_command;
static bool next_on_glibc;

static void exec_next_command(void) {
    static char preload[2 * PATH_MAX] = "LD_PRELOAD=", settings[1024];
    if (way == PRELOADED && !next_on_glibc)
        strcat(strcat(preload, built("libkerf.so")), " ");
    if (current->preloads)
        strcat(preload, strchr(current->preloads, '/') ? built(current->preloads) : current->preloads);
    snprintf(settings, sizeof settings, "%s", current->env ? current->env : "");
    for (char *setting = strtok(settings, " "); setting; setting = strtok(NULL, " "))
        putenv(setting);

    /* The program of the preloaded way is the only one that is not linked to kerf. */
    char plain[PATH_MAX];
    snprintf(plain, sizeof plain, "c-tests/preloaded%s", strrchr(program, '/'));
    const char *path = next_on_glibc ? built(plain) : program;
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    if (current->before_exec)
        current->before_exec();
    const char *emulator = getenv("TEST_EMULATOR");
    if (emulator)
        execlp(emulator, emulator, "-E", preload, path, next_command, way_name, current->name, NULL);
    else if (putenv(preload) == 0)
        execl(path, path, next_command, way_name, current->name, NULL);
    fail("cannot start %s: %m", path);
}

static const char *output_of(const char *command, bool on_glibc) {
    const char *timeout = getenv("TEST_TIMEOUT");
    next_command = command;
    next_on_glibc = on_glibc;
    struct outcome outcome = capture_group(exec_next_command, timeout ? atoi(timeout) : 60);
    if (outcome.status == 0)
        return outcome.output;
    fputs(outcome.output, stderr);
    if (WIFSIGNALED(outcome.status))
        fail("%s: %s", command, WTERMSIG(outcome.status) == SIGKILL ? "timed out" : strsignal(WTERMSIG(outcome.status)));
    _exit(WEXITSTATUS(outcome.status) == SKIPPED ? SKIPPED : 1);
}

static void check_same_lines(const char *ours, const char *theirs) {
    CHECK(*theirs);
    while (*ours || *theirs) {
        int our_length = strcspn(ours, "\n"), their_length = strcspn(theirs, "\n");
        if (our_length != their_length || memcmp(ours, theirs, our_length) != 0)
            fail("kerf:  %.*s\nglibc: %.*s", our_length, ours, their_length, theirs);
        ours += our_length + (ours[our_length] == '\n');
        theirs += their_length + (theirs[their_length] == '\n');
    }
}

static void run_case(void) {
    if (current->not_emulated && getenv("TEST_EMULATOR"))
        skip(current->not_emulated);
#ifndef __GLIBC__
    if (current->not_musl)
        skip(current->not_musl);
    if (current->same_as_glibc)
        skip("there is no glibc to compare with");
#endif
    bool on_glibc = way == GLIBC || current->beside_glibc;
    if (!on_glibc)
        output_of("prove", false);
    const char *output = output_of("body", on_glibc);
    if (current->same_as_glibc)
        check_same_lines(output, output_of("body", true));
    else
        check_matches(output, current->prints ? current->prints : "");
}

static void read_arguments(int count, char **arguments) {
    if (count != (count > 1 && strcmp(arguments[1], "list") == 0 ? 3 : 4))
        fail("usage: %s list WAY | run WAY CASE | body WAY CASE", arguments[0]);
    program = arguments[0];
    way_name = arguments[2];
    way = way_named(way_name);
    current = count == 4 ? case_named(arguments[3]) : NULL;
    if (strcmp(arguments[1], "body") == 0) {
        note_resident_baseline();
        if (current->early)
            current->early();
    }
}

#ifdef __GLIBC__
__attribute__((section(".preinit_array"), used)) static void (*before_constructors)(int, char **) = read_arguments;
#else
/* musl runs no .preinit_array, and gives constructors no arguments. They lie before the environment. */
static void find_arguments(void) {
    char **end = environ - 1;
    long count = 1;
    while ((long)end[-count - 1] != count)
        count++;
    read_arguments(count, end - count);
    /* The system's own programs, such as popen's shell, could not load this build. */
    unsetenv("LD_PRELOAD");
}
__attribute__((section(".init_array.00001"), used)) static void (*before_constructors)(void) = find_arguments;
#endif

int main(int count __attribute__((unused)), char **arguments) {
    if (strcmp(arguments[1], "body") == 0)
        current->body();
    else if (strcmp(arguments[1], "prove") == 0)
        prove_kerf_serves_malloc();
    else if (current)
        run_case();
    else
        for (const struct test_case **test = __start_cases; test < __stop_cases; test++)
            if ((*test)->ways == 0 || (*test)->ways & way)
                puts((*test)->name);
    return 0;
}
