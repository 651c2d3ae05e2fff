/* What the kernel and the heap say about this process. Only work_lightly and settled_growth allocate. */
#include "support.h"

#include <fcntl.h>
#include <sys/resource.h>

long proc_number(const char *path, const char *label) {
    char text[4096] = "";
    int file = open(path, O_RDONLY);
    if (file < 0 || read(file, text, sizeof text - 1) <= 0 || !strstr(text, label))
        fail("cannot read %s from %s", label, path);
    close(file);
    return atol(strstr(text, label) + strlen(label));
}

static long resident_baseline;

long resident_growth(void) {
    return proc_number("/proc/self/status", "RssAnon:") * (long)KIB - resident_baseline;
}

/* The kernel's peak includes the pages of files, which only grow in number. */
long peak_growth(void) {
    long of_files = proc_number("/proc/self/status", "RssFile:");
    return (proc_number("/proc/self/status", "VmHWM:") - of_files) * (long)KIB - resident_baseline;
}

void note_resident_baseline(void) {
    resident_baseline = resident_growth();
}

/* With no background thread, only calls into the heap can return memory. */
void work_lightly(int rounds) {
    for (int round = 0; round < rounds; round++) {
        for (size_t size = 32; size <= 8 * KIB; size += 32)
            free(filled(size, 1));
        usleep(25000);
    }
}

long settled_growth(size_t target) {
    for (int round = 0; round < 60 && resident_growth() > (long)target; round++)
        work_lightly(1);
    return resident_growth();
}

long mapping_count(void) {
    char text[4096];
    long count = 0;
    int file = open("/proc/self/maps", O_RDONLY);
    CHECK(file >= 0);
    for (ssize_t length; (length = read(file, text, sizeof text)) > 0;)
        while (length--)
            count += text[length] == '\n';
    close(file);
    return count;
}

long page_faults(void) {
    struct rusage usage;
    CHECK(getrusage(RUSAGE_SELF, &usage) == 0);
    return usage.ru_minflt;
}

long huge_page_bytes(void) {
    return proc_number("/proc/self/smaps_rollup", "AnonHugePages:") * (long)KIB;
}

void require_huge_pages(void) {
    char *probe = mmap(NULL, 4 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    long before = huge_page_bytes();
    CHECK(probe != MAP_FAILED);
    madvise(probe, 4 * MIB, MADV_HUGEPAGE);
    probe[2 * MIB] = 1;
    if (page_size() != 4096 || huge_page_bytes() == before)
        skip("this kernel gives no huge pages of 2 MiB");
    munmap(probe, 4 * MIB);
}

static void exit_normally(void) {
    exit(0);
}

/* The counters are printed at exit, so a child exits for us. Those that are zero are left out. */
long counter(const char *name) {
    char label[64];
    snprintf(label, sizeof label, "kerf: %s ", name);
    const char *report = capture(exit_normally).output, *line = strstr(report, label);
    check_matches(report, "kerf: * bytes live*");
    return line ? atol(line + strlen(label)) : 0;
}
