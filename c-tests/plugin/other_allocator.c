/* Exports what jemalloc, mimalloc, tcmalloc and snmalloc do. Behind kerf none of it may run, so every
 * function traps. */
#include <limits.h> /* defines __GLIBC__ */
#include <stddef.h>

static void trap(void) {
    __builtin_trap();
}

#define TRAP(name) void trap_##name(void) __asm__(#name) __attribute__((alias("trap")));
TRAP(malloc) TRAP(calloc) TRAP(realloc) TRAP(free) TRAP(aligned_alloc) TRAP(malloc_usable_size)
TRAP(strdup) TRAP(wcsdup) TRAP(malloc_size) TRAP(malloc_good_size)
TRAP(mallocx) TRAP(rallocx) TRAP(xallocx) TRAP(sallocx) TRAP(dallocx) TRAP(sdallocx)
TRAP(reallocf) TRAP(reallocarr) TRAP(vfree) TRAP(_aligned_malloc) TRAP(__posix_memalign) TRAP(__libc_cfree)
TRAP(tc_malloc) TRAP(tc_malloc_skip_new_handler) TRAP(tc_calloc) TRAP(tc_realloc) TRAP(tc_memalign)
TRAP(tc_free) TRAP(tc_free_sized) TRAP(tc_malloc_size) TRAP(tc_nallocx)
TRAP(tc_new) TRAP(tc_newarray_aligned_nothrow) TRAP(tc_delete_sized) TRAP(tc_deletearray_aligned)
TRAP(MallocExtension_GetAllocatedSize) TRAP(_ZN22TCMallocImplementation16GetAllocatedSizeEPKv)
TRAP(_Znwm) TRAP(_Znam) TRAP(_ZnwmRKSt9nothrow_t) TRAP(_ZnwmSt11align_val_t) TRAP(_ZdlPv) TRAP(_ZdlPvm)

#ifdef __GLIBC__
static void (*choose(void))(void) {
    return trap;
}
void nallocx(void) __attribute__((ifunc("choose")));
#else
TRAP(nallocx)
#endif

/* Stands for the virtual method table of tcmalloc's MallocExtension. */
void (*const other_allocator_vtable[])(void) = {trap__ZN22TCMallocImplementation16GetAllocatedSizeEPKv};

/* Unlike the functions above, this must stay bound to this library. */
size_t mi_good_size(size_t size) {
    return 2 * size;
}
