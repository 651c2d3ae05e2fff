/* Many bugs in one run, for suppressions and baselines. The files in ../saved describe them. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void *volatile sink;
static volatile long seen;
static char line[80];

static char *gone(void) {
  char *volatile text = malloc(10);
  memcpy(text, "some text", 10);
  free(text);
  return text;
}

static void twice(void) { free(gone()); }
static void by_instruction(void) { seen = *gone(); }
static void by_strlen(void) { seen = (long)strlen(gone()); }
static void by_strcmp(void) { seen = strcmp(gone(), "some"); }
static void by_strchr(void) { seen = strchr(gone(), 'x') != NULL; }
static void by_memcmp(void) { seen = memcmp(gone(), "some", 4); }
static void by_memcpy(void) { memcpy(line, gone(), 9); }
static void by_strcpy(void) { strcpy(gone(), "abc"); }
static void by_snprintf(void) { snprintf(line, sizeof line, "<%s>", gone()); }
static void by_write(void) { seen = write(open("/dev/null", O_WRONLY), gone(), 5); }
static void by_read(void) { seen = read(open("/dev/zero", O_RDONLY), gone(), 5); }

static void *in_a_thread(void *unused) {
  sink = malloc(101);
  return sink = unused;
}

static void aligned(void) { seen = posix_memalign((void **)&sink, 64, 102); }
static void descend(int levels) { levels ? descend(levels - 1) : (void)(sink = malloc(103)); }

static void far_below(void) {
  for (int i = 0; i < 3000; i++) descend(16);
}

static void with_a_child(void) { *(void **)(sink = calloc(1, 16)) = malloc(104); }
static void grown(void) { sink = realloc(malloc(1), 105); }

static void at_exit(void) {
  sink = malloc(106);
  sink = NULL;
}

static void held_inside(void) {
  static char *volatile middle;
  middle = (char *)malloc(105) + 13;
  seen = middle != NULL;
}

static void one_past(void) {
  char *volatile block = malloc(5);
  block[5] = 1;
  free(block);
}

int main(int count, char **words) {
  if (count > 1 && strstr(words[1], "tidy")) {
    if (*words[1] == 'u') sink = strdup(words[1]);
    return puts("this allocates a buffer") < 0;
  }
  if (count > 1 && strcmp(words[1], "past") == 0) return one_past(), 0;
  twice(), by_instruction(), by_strlen(), by_strcmp(), by_strchr(), by_memcmp(), by_memcpy();
  by_strcpy(), by_snprintf(), by_write(), by_read();
  pthread_t thread;
  if (pthread_create(&thread, NULL, in_a_thread, NULL) || pthread_join(thread, NULL)) return 1;
  aligned(), with_a_child(), grown(), held_inside(), far_below();
  return atexit(at_exit);
}
