// Behaves as services do, in the way that argv[1] names. Each step waits for a line of input.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static void *volatile kept;

static void in_worker(void) { kept = malloc(7000); }
static void in_child(void) { kept = malloc(30); }

static void *say_id_and_wait(void *unused) {
  char line[16];
  if (dprintf(1, "%d\n", getpid()) < 0 || read(0, line, sizeof line) < 0) abort();
  return unused;
}

// The worker is forked when the command has long returned, and no longer has the variables.
static int become_daemon(void) {
  if (daemon(1, 1) != 0) return 1;
  for (char **variable = environ; *variable; variable++) memset(*variable, 0, strlen(*variable));
  say_id_and_wait(NULL);
  if (fork() == 0) {
    in_worker();
    say_id_and_wait(NULL);
  }
  wait(NULL);
  return 0;
}

static void fork_children(int count) {
  for (int i = 0; i < count; i++) {
    if (fork() == 0) {
      in_child();
      _exit(0);
    }
    wait(NULL);
  }
  say_id_and_wait(NULL);
}

// It has no child, and is the only one to hold its socket, for which standard output stands.
static int activated(void) {
  in_worker();
  if (wait(NULL) != -1 || errno != ECHILD) return 1;
  char line[16];
  if (dprintf(1, "%d\n", getpid()) < 0 || close(1) != 0 || read(0, line, sizeof line) < 0) abort();
  return 7;
}

static int load_plugin(const char *path) {
  void *(*grow)(void) = dlsym(dlopen(path, RTLD_NOW), "plugin_grow");
  if (unlink(path) != 0) return 1;
  kept = grow();
  say_id_and_wait(NULL);
  return 0;
}

// Two functions that each call their second argument with their first: one as a JIT compiler makes
// them, with a frame pointer, and one as Python's trampolines are.
#ifdef __x86_64__
static const unsigned char framed[] = {0x55, 0x48, 0x89, 0xe5, 0xff, 0xd6, 0x5d, 0xc3};
static const unsigned char trampoline[] = {0x48, 0x83, 0xec, 0x08, 0xff, 0xd6, 0x48, 0x83, 0xc4, 0x08, 0xc3};
#else
static const unsigned framed[] = {0xa9bf7bfd, 0x910003fd, 0xd63f0020, 0xa8c17bfd, 0xd65f03c0};
#define trampoline framed
#endif
typedef void *Generated(size_t, void *(*)(size_t));
static char *code;

static void *call_inner(size_t size) { return ((Generated *)(code + 64))(size, malloc); }

static int run_generated(int writes_map) {
  code = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  memcpy(code, framed, sizeof framed);
  memcpy(code + 64, trampoline, sizeof trampoline);
  __builtin___clear_cache(code, code + 4096);
  if (mprotect(code, 4096, PROT_READ | PROT_EXEC) != 0) return 1;
  char path[64];
  sprintf(path, "/tmp/perf-%d.map", getpid());
  FILE *map = fopen(path, "w");
  if (writes_map) fprintf(map, "%p 40 JS:*serve /app.js:3:1\n%p 40 py::grow:/app.py\n", code, code + 64);
  fclose(map);
  if (fork() == 0) _exit(!((Generated *)code)(900000, call_inner));
  wait(NULL);
  kept = ((Generated *)code)(900000, call_inner);
  return 0;
}

int main(int count, char **arguments) {
  const char *way = count > 1 ? arguments[1] : "";
  if (!strcmp(way, "daemon")) return become_daemon();
  if (!strcmp(way, "activated")) return activated();
  if (!strcmp(way, "plugin")) return load_plugin(arguments[2]);
  if (!strcmp(way, "generated")) return run_generated(count > 2);
  if (!strcmp(way, "children")) fork_children(atoi(arguments[2]));
  if (!strcmp(way, "headless")) {
    pthread_t thread;
    in_worker();
    pthread_create(&thread, NULL, say_id_and_wait, NULL);
    pthread_exit(NULL);
  }
  return 0;
}
