/* Each memory system call that a workload makes fails in turn. A seccomp filter hands the calls to
 * a referee thread, which lets them through or answers in the kernel's place. */
#include "test.h"

#include <linux/seccomp.h>
#include <semaphore.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>

static struct {
    int call;
    int error;        /* 0 places a mapping elsewhere, as kernels before 4.17 may */
    long first, last; /* which calls fail, counted from 1 */
} fault;
static long *calls_seen; /* shared with the children */
static _Atomic bool injecting;
static int listener;
static sem_t listening;

static struct seccomp_notif_resp judge(const struct seccomp_notif *request) {
    const __u64 *arguments = request->data.args;
    struct seccomp_notif_resp answer = {.id = request->id};
    bool fails = injecting && ++*calls_seen >= fault.first && *calls_seen <= fault.last;
    if (fails && fault.error)
        answer.error = -fault.error;
    else if (fails && !(arguments[3] & MAP_FIXED))
        answer.val = (long)mmap(NULL, arguments[1], arguments[2], arguments[3] & ~MAP_FIXED_NOREPLACE, -1, 0);
    else
        answer.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    return answer;
}

static void *referee(void *unused) {
    sem_wait(&listening);
    for (struct seccomp_notif request = {0}; ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &request) == 0;) {
        struct seccomp_notif_resp answer = judge(&request);
        CHECK(ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer) == 0);
        memset(&request, 0, sizeof request);
    }
    return unused;
}

static void start_referee(void) {
    sem_init(&listening, 0, 0);
    start_thread(referee, NULL);
    listener = filter_system_calls(&fault.call, 1, SECCOMP_RET_USER_NOTIF, SECCOMP_RET_ALLOW);
    sem_post(&listening);
}

static struct held {
    char *block;
    size_t size;
} held[48];
static size_t refusals;

/* One byte in every few pages shows dirty, lost and shared memory, and keeps a run cheap. */
#define FOR_EACH_MARK(offset, size) for (size_t offset = 0; offset < (size); offset += 3000 + (size) / 6)

static void check_marks(const char *block, size_t size, size_t limit, char mark) {
    FOR_EACH_MARK(offset, size)
        if (offset < limit && block[offset] != mark)
            fail("byte %zu of %zu is %d, not %d", offset, size, block[offset], mark);
}

static void release(struct held *slot) {
    check_marks(slot->block, slot->size, slot->size, 1 + (slot - held));
    errno = EDOM;
    free(slot->block);
    COMPARE(errno, ==, EDOM);
    *slot = (struct held){0};
}

static void replace(struct held *slot, size_t size, size_t how) {
    char mark = 1 + (slot - held);
    if (how != 0)
        release(slot);
    errno = 0;
    char *block = how == 0 ? realloc(slot->block, size) : how == 1 ? calloc(size, 1) : memalign(16 << 4 * how, size);
    if (!block) {
        COMPARE(errno, ==, ENOMEM);
        refusals++;
        return;
    }
    if (how == 0)
        check_marks(block, slot->size, size, mark);
    if (how == 1)
        check_marks(block, size, size, 0);
    FOR_EACH_MARK(offset, size)
        block[offset] = mark;
    *slot = (struct held){block, size};
}

static void work(void) {
    static uint64_t seed;
    for (int step = 1; step <= 150; step++) {
        replace(&held[random_below(&seed, COUNT(held))], random_size(&seed, 23), random_below(&seed, 5));
        if (step % 50 == 0)
            malloc_trim(0);
    }
    static const size_t huge_sizes[] = {34 * MIB, 70 * MIB, 200 * MIB, 40 * MIB};
    release(held);
    FOR_EACH(size, huge_sizes)
        replace(held, *size, 0);
}

static pthread_barrier_t turn;

static void *work_in_turn(void *unused) {
    pthread_barrier_wait(&turn);
    work();
    return unused;
}

static void survive_the_fault(void) {
    start_referee();
    pthread_barrier_init(&turn, NULL, 2);
    pthread_t second = start_thread(work_in_turn, NULL);
    size_t live = kerf_stats().live;
    injecting = true;
    work();
    pthread_barrier_wait(&turn);
    join_thread(second);
    FOR_EACH(slot, held)
        release(slot);
    if (fault.call != SYS_mmap || fault.error == 0)
        COMPARE(refusals, ==, 0);

    injecting = false;
    use_heap();
    COMPARE(kerf_stats().live, <=, live + 256 * KIB);
}

static void inject_in_turn(int call, int error) {
    calls_seen = mmap(NULL, sizeof *calls_seen, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    fault.call = call;
    fault.error = error;
    do {
        fault.first++;
        for (int persists = 0; persists <= 1; persists++) {
            fault.last = persists ? INT32_MAX : fault.first;
            *calls_seen = 0;
            context("calls %ld to %ld failing", fault.first, fault.last);
            run_in_child(survive_the_fault);
        }
    } while (*calls_seen >= fault.first);
    /* Otherwise the workload no longer makes the call, and nothing was tested. */
    COMPARE(fault.first, >, 2);
}

CASE(mmap_fails, .ways = ON_KERF, .not_emulated = QEMU_SECCOMP) {
    inject_in_turn(SYS_mmap, ENOMEM);
}

CASE(mmap_ignores_its_hint, .ways = ON_KERF, .not_emulated = QEMU_SECCOMP) {
    inject_in_turn(SYS_mmap, 0);
}

CASE(mremap_fails, .ways = ON_KERF, .not_emulated = QEMU_SECCOMP) {
    inject_in_turn(SYS_mremap, ENOMEM);
}

CASE(munmap_fails, .ways = ON_KERF, .not_emulated = QEMU_SECCOMP) {
    inject_in_turn(SYS_munmap, ENOMEM);
}

CASE(madvise_fails, .ways = ON_KERF, .not_emulated = QEMU_SECCOMP) {
    inject_in_turn(SYS_madvise, EAGAIN);
}
