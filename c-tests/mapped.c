/* A mapped block is a kernel mapping of its own, and its pages are released through the C library. */
#include "test.h"

#include <linux/userfaultfd.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/wait.h>

static const size_t MAPPED_SIZES[] = {1000 * KIB, 4 * MIB, 64 * MIB};

static char *round_down_to_page(char *address) {
    return (char *)((uintptr_t)address & -page_size());
}

static void fix_mmap_threshold(void) {
    CHECK(mallopt(M_MMAP_THRESHOLD, 128 * KIB));
}

CASE(regrowth_does_not_reuse_a_file_mapping) {
    fix_mmap_threshold();
    FOR_EACH(size, MAPPED_SIZES) {
        char *block = filled(*size, 1), first_byte;
        char *page = round_down_to_page(block + *size / 2) + 2 * page_size();
        int file = memfd_create("contents", 0);
        CHECK(ftruncate(file, page_size()) == 0);
        CHECK(mmap(page, page_size(), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == page);
        CHECK((block = realloc(block, *size / 2)) && (block = realloc(block, *size)));
        free(memset(block, 2, *size));
        CHECK(pread(file, &first_byte, 1, 0) == 1 && first_byte == 0);
    }
}

CASE(shrinking_reads_no_guard_page) {
    fix_mmap_threshold();
    FOR_EACH(size, MAPPED_SIZES) {
        char *block = filled(*size, 1);
        CHECK(mprotect(round_down_to_page(block) + page_size(), page_size(), PROT_NONE) == 0);
        CHECK((block = realloc(block, 5 * page_size())) && block[4 * page_size()] == 1);
        free(block);
    }
}

CASE(growth_keeps_the_lock, .not_emulated = QEMU_MEMORY) {
    char *block = filled(MIB, 1);
    if (mlock(block, MIB) != 0)
        skip("this user may not lock that much");
    CHECK((block = realloc(block, 3 * MIB)));
    COMPARE(proc_number("/proc/self/status", "VmLck:") * KIB, >=, 3 * MIB);
}

CASE(growth_needs_no_space_for_a_copy, .not_emulated = "qemu ignores a guest's memory limits") {
    set_limit(RLIMIT_AS, 170 * MIB);
    for (size_t alignment = 16; alignment <= 4 * MIB; alignment *= 64) {
        char *block = memalign(alignment, 100 * MIB), *first_page = round_down_to_page(block - 1);
        CHECK(block);
        /* The extent of an aligned block's mapping is unknown, and mremap refuses one that advice has split. */
        if (alignment == 16)
            CHECK(madvise(first_page, block + 100 * MIB - first_page, MADV_DONTDUMP) == 0);
        context("alignment %zu", alignment);
        CHECK((block = realloc(block, 150 * MIB)));
        free(block);
    }
}

static _Atomic bool should_stop;

static void *fork_repeatedly(void *unused) {
    while (!should_stop) {
        if (fork() == 0)
            _exit(0);
        wait(NULL);
    }
    return unused;
}

CASE(resizing_beside_a_fork_copies_nothing, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    char *block = filled(64 * MIB, 1);
    pthread_t thread = start_thread(fork_repeatedly, NULL);
    for (size_t step = 0; step < 200; step++) {
        usleep(500);
        CHECK((block = realloc(block, 64 * MIB + step % 2 * 64 * KIB)));
    }
    should_stop = true;
    join_thread(thread);
    COMPARE(peak_growth(), <, 80 * MIB);
}

CASE(no_guard_page_survives_at_the_mapping_limit, .ways = PRELOADED | GLIBC, .not_emulated = QEMU_MEMORY) {
    enum { STACK_SIZE = 200000, MAX_STACK_COUNT = 40000 };
    static char *stacks[MAX_STACK_COUNT];
    size_t count = 0;
    fix_mmap_threshold();
    while (count < MAX_STACK_COUNT && (stacks[count] = malloc(STACK_SIZE)) &&
           mprotect(round_down_to_page(stacks[count]) + page_size(), page_size(), PROT_NONE) == 0)
        count++;
    if (count == MAX_STACK_COUNT)
        skip("vm.max_map_count is above the default");
    for (size_t i = 0; i < 20; i++)
        free(stacks[count / 2 + 2 * i]);
    char *block;
    for (int i = 0; i < 200 && (block = malloc(STACK_SIZE)); i++)
        memset(block, 1, 3 * page_size());
}

CASE(a_userfaultfd_range_is_never_touched, .not_emulated = "qemu has no userfaultfd") {
    int fault_file = syscall(SYS_userfaultfd, 0);
    if (fault_file < 0 || ioctl(fault_file, UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}) != 0)
        skip("this user may not use userfaultfd");
    fix_mmap_threshold();
    for (size_t alignment = 16; alignment <= page_size(); alignment *= 256) {
        char *block = memalign(alignment, 8 * MIB), *first_page = round_down_to_page(block);
        struct uffdio_register registration = {
            .range = {(uintptr_t)first_page, round_down_to_page(block + 8 * MIB - 1) + page_size() - first_page},
            .mode = UFFDIO_REGISTER_MODE_MISSING};
        CHECK(ioctl(fault_file, UFFDIO_REGISTER, &registration) == 0);
        CHECK(malloc(8 * MIB));
        free(block);
    }
}
