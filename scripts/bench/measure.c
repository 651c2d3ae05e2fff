// measure [--stopped] PRELOAD COMMAND...
//
// Runs the command, then ends stderr with the line "seconds CPU-seconds peak-KiB wait-status".
// A child's peak starts at its parent's, so the parent has to be this small.
// With --stopped it first moves to a new process group and stops, so that its parent can schedule it.
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "workloads/workload.h"

enum { TIME_LIMIT_SECONDS = 600 };

static double to_seconds(struct timeval time) { return time.tv_sec + time.tv_usec / 1e6; }

int main(int argc, char **argv) {
  if (argc > 1 && !strcmp(argv[1], "--stopped")) {
    if (setpgid(0, 0) || prctl(PR_SET_PDEATHSIG, SIGKILL) || raise(SIGSTOP)) return 2;
    argc--, argv++;
  }
  if (argc < 3) return 2;
  uint64_t start = now_ns();
  pid_t child = fork();
  if (child == 0) {
    if (*argv[1]) setenv("LD_PRELOAD", argv[1], 1);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(TIME_LIMIT_SECONDS);
    execvp(argv[2], argv + 2);
    perror(argv[2]);
    _exit(127);
  }
  int status;
  struct rusage usage;
  if (child < 0 || wait4(child, &status, 0, &usage) < 0) return 2;
  double seconds = (now_ns() - start) / 1e9, cpu_seconds = to_seconds(usage.ru_utime) + to_seconds(usage.ru_stime);
  fprintf(stderr, "\n%f %f %ld %d\n", seconds, cpu_seconds, usage.ru_maxrss, status);
  return 0;
}
