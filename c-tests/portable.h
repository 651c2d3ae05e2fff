/* Today's glibc, as far as the tests use it, on an older one and on musl. What is weak here comes from
 * kerf, or is missing, and then its cases are skipped. */
#include <asm/unistd.h>
#include <dlfcn.h>
#include <sys/syscall.h>

#ifdef __GLIBC__
#include <gnu/lib-names.h>
#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* mallinfo */
#define BUILT_FOR_GLIBC(minor) __GLIBC_PREREQ(2, minor)
#else
#include <ucontext.h>
#define BUILT_FOR_GLIBC(minor) 0
#endif

#ifdef __cplusplus
extern "C" {
#endif

#define WEAK __attribute__((weak))
#define MALLINFO(name, type)                                                                      \
    struct name {                                                                                 \
        type arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost; \
    };                                                                                            \
    WEAK struct name name(void)

#if !BUILT_FOR_GLIBC(33)
MALLINFO(mallinfo2, size_t);
#endif

#if defined __GLIBC__ && !BUILT_FOR_GLIBC(27)
WEAK void *reallocarray(void *, size_t, size_t);
#define memfd_create(name, flags) ((int)syscall(__NR_memfd_create, name, flags))
#define mlock2(start, length, flags) ((int)syscall(__NR_mlock2, start, length, flags))
#define MLOCK_ONFAULT 1
#define MFD_CLOEXEC 1
#define SYS_seccomp __NR_seccomp
#define MADV_WIPEONFORK 18
#endif

#ifndef MAP_FIXED_NOREPLACE
#define MAP_FIXED_NOREPLACE 0x100000
#endif

WEAK void cfree(void *);

#ifdef __GLIBC__
void *__libc_malloc(size_t), *__libc_calloc(size_t, size_t), *__libc_realloc(void *, size_t);
void *__libc_memalign(size_t, size_t), *__libc_valloc(size_t), *__libc_pvalloc(size_t);
void __libc_free(void *);
int __libc_mallopt(int, int);
struct mallinfo __libc_mallinfo(void);
#else
#define NEXT(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))
#define __libc_malloc NEXT(malloc)
#define __libc_realloc NEXT(realloc)
#define __libc_free NEXT(free)
MALLINFO(mallinfo, int);
enum { M_MXFAST = 1, M_TRIM_THRESHOLD = -1, M_TOP_PAD = -2, M_MMAP_THRESHOLD = -3, M_MMAP_MAX = -4,
       M_CHECK_ACTION = -5, M_PERTURB = -6, M_ARENA_TEST = -7, M_ARENA_MAX = -8 };
WEAK int mallopt(int, int), malloc_trim(size_t), malloc_info(int, FILE *);
WEAK void malloc_stats(void), *pvalloc(size_t), *dlmopen(long, const char *, int);
#pragma weak getcontext
#pragma weak makecontext
#pragma weak swapcontext
#define LIBC_SO "libc.so"
#define LM_ID_NEWLM (-1)
#define RTLD_DEEPBIND 0
#endif

#ifdef __cplusplus
}
#endif
