/* What every C test shares: case declarations, checks, and helpers for blocks, threads and children.
 * Each case runs in a fresh process, and must exit with 0 and print nothing unless it says otherwise. */
#ifndef KERF_TEST_H
#define KERF_TEST_H

#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "kerf.h"
#include "portable.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Weak, so that one object file serves every way of linking and also runs on glibc alone. */
#pragma weak kerf_version
#pragma weak kerf_stats
#pragma weak kerf_heap_walk
#pragma weak free_sized
#pragma weak free_aligned_sized

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define FOR_EACH(item, array) for (__typeof__(&*(array)) item = (array); item < (array) + COUNT(array); item++)
/* Hides a value from the compiler, which rightly objects to much of what these tests do. */
#define OPAQUE(value) ({ __typeof__((value) + 0) hidden = (value); __asm__ volatile("" : "+r"(hidden)); hidden; })

/* Cases */

enum way { PRELOADED = 1, SHARED = 2, ARCHIVE = 4, STATIC = 8, GLIBC = 16 };
#define ON_KERF (PRELOADED | SHARED | ARCHIVE | STATIC)
#define WITH_LOADER (PRELOADED | SHARED | ARCHIVE | GLIBC)

struct test_case {
    const char *name;
    void (*body)(void);
    unsigned ways;             /* where it applies; by default everywhere, glibc's own malloc included */
    const char *env;           /* "NAME=value NAME=value" */
    void (*before_exec)(void); /* sets limits or identities for the case's process */
    void (*early)(void);       /* runs from .preinit_array */
    const char *prints;        /* an extended shell pattern for the whole output */
    bool same_as_glibc;        /* the output must be what the case prints on glibc */
    bool beside_glibc;         /* glibc serves malloc, and the case loads kerf itself */
    const char *preloads;      /* a library to preload too: a path in the build folder, or a name */
    const char *not_emulated;  /* why qemu-user cannot run it */
    const char *not_musl;      /* why it does not apply to musl */
};

#define MUSL_DLOPEN "musl's dlopen refuses a library with initial-exec TLS"
#define QEMU_SECCOMP "qemu has no seccomp"
#define QEMU_MEMORY "qemu's own memory is counted with the program's"

#define CASE(id, ...)                                                                          \
    static void id(void);                                                                      \
    static const struct test_case id##_case = {.name = #id, .body = id, __VA_ARGS__};          \
    __attribute__((section("cases"), used)) static const struct test_case *id##_entry = &id##_case; \
    static void id(void)

/* Checks. None of these allocates. */

#define PRINTF_LIKE __attribute__((format(printf, 1, 2)))
PRINTF_LIKE void say(const char *format, ...);
PRINTF_LIKE void context(const char *format, ...); /* shown if a later check fails */
PRINTF_LIKE __attribute__((noreturn)) void fail(const char *format, ...);
__attribute__((noreturn)) void skip(const char *reason);

#define CHECK(condition) ((condition) ? (void)0 : fail("%s:%d: not true: %s", __FILE__, __LINE__, #condition))
#define COMPARE(left, relation, right)                                                         \
    do {                                                                                       \
        long left_value = (long)(left), right_value = (long)(right);                           \
        if (!(left_value relation right_value))                                                \
            fail("%s:%d: %s is %ld, not %s %ld", __FILE__, __LINE__, #left, left_value, #relation, right_value); \
    } while (0)
#define CHECK_REFUSED(call, error) do { errno = 0; CHECK((call) == NULL); COMPARE(errno, ==, error); } while (0)
void check_matches(const char *text, const char *pattern);

/* Blocks */

/* One request for each route through the heap: fine and coarse runs, chunks below and above the
 * mmap threshold, the page pool, and a mapping of its own. */
static const size_t TIER_SIZES[] = {24, 1000, 3000, 20000, 100000, 200000, 1500000, 40 * MIB};

size_t page_size(void);
bool glibc_at_least(int minor_version); /* on musl kerf answers as 2.38 does */
size_t chunk_size(size_t request);
size_t header_word(const void *block);
bool is_mapped(const void *block);
size_t random_below(uint64_t *state, size_t bound);
size_t random_size(uint64_t *state, unsigned max_log2); /* as many small as large */
void *filled(size_t size, int byte);
bool all_bytes_are(const void *block, size_t size, int byte);
void use_heap(void); /* allocates, grows, checks and frees blocks of up to 2 MiB */

/* Written blocks, linked through themselves. */
struct pile {
    struct pile *next;
    size_t size;
};
struct pile *pile_up(size_t bytes, size_t smallest, size_t largest);
struct pile *pile_up_until_refused(size_t smallest, size_t largest, size_t *bytes);
struct pile *thin_out(struct pile *pile, size_t keep_one_in); /* returns the survivors */
void free_pile(struct pile *pile);

/* Threads and processes */

pthread_t start_thread(void *(*body)(void *), void *argument);
void *join_thread(pthread_t thread);
void run_in_thread(void (*body)(void));
void run_in_threads(size_t count, void (*body)(void));
void run_then_sleep(void (*body)(void)); /* returns when the body has; its thread never ends */
void start_busy_threads(size_t count);   /* they allocate and free for as long as the process lives */
void free_busy_threads_blocks(void);

struct outcome {
    int status; /* as from waitpid */
    const char *output;
};
struct outcome capture(void (*body)(void)); /* runs it in a forked child */
void run_in_child(void (*body)(void));      /* and requires success */

/* Sets seccomp actions for this thread and its future ones. Returns the listener, if one is needed. */
int filter_system_calls(const int *calls, size_t count, unsigned listed, unsigned others);

void set_limit(int resource, size_t value); /* or skips the case */
void *load_library(const char *path, int flags);
const char *built(const char *name); /* the path of a file in the build folder */
long proc_number(const char *path, const char *label);
long resident_growth(void);         /* anonymous resident bytes gained since the case began */
long settled_growth(size_t target); /* the same, after up to 1.5 s of light work to reach the target */
long mapping_count(void);
void work_lightly(int rounds); /* each is 256 blocks taken and freed, and a pause of 25 ms */
long peak_growth(void);        /* of the resident size, since the case began */
long page_faults(void);
long huge_page_bytes(void);
void require_huge_pages(void); /* skips the case if the kernel gives none on request */

/* A case that reads the heap's counters. It sets KERF_STATS, so they are printed when it ends too. */
#define COUNTED .env = "KERF_STATS=1", .prints = "kerf: *"
long counter(const char *name);

#ifdef __cplusplus
}
#endif
#endif
