// A program that is a set of named cases: `program NAME` runs the one defined by CASE(NAME).
#pragma once
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *program;
static void (*chosen)(void);

#define CASE(name)                                                      \
  static void name(void);                                               \
  __attribute__((constructor)) static void offer_##name(int, char **);  \
  static void offer_##name(int argc, char **argv) {                     \
    if (argc > 1 && strcmp(argv[1], #name) == 0) chosen = name, program = argv[0]; \
  }                                                                     \
  __attribute__((noinline)) static void name(void)

#define REQUIRE(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), _exit(99)))

// Keeps the compiler from knowing where a pointer came from.
static inline char *hide(void *pointer) {
  __asm__ volatile("" : "+r"(pointer));
  return (char *)pointer;
}

// Overwrites dead frames, so that no stale copy of a pointer is left on the stack.
__attribute__((noinline, unused)) static void scrub(void) {
  volatile char pad[16384];
  for (size_t i = 0; i < sizeof pad; i++) pad[i] = 0;
}

static inline pthread_t start(void *(*run)(void *), void *argument) {
  pthread_t thread;
  REQUIRE(pthread_create(&thread, NULL, run, argument) == 0);
  return thread;
}

static inline void block_every_signal(void) {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, NULL);
}

int main(void) {
  REQUIRE(chosen);
  chosen();
  return 0;
}
