// The bugs that a course on memory teaches. Each `BUG` is one finding, on that line.
#include "cases.h"

#include <fcntl.h>

#define BUG(call) ((void)(call), hide(NULL))

char *gets(char *);
static char line[200];
static volatile long sink;
static const char *volatile long_text = "twenty characters...";
char global_name[8], global_neighbour[64];

static size_t hide_size(size_t size) { return (size_t)hide((void *)size); }
static void set_input(const char *text) {
  int ends[2];
  REQUIRE(pipe(ends) == 0 && write(ends[1], text, strlen(text)) > 0 && dup2(ends[0], 0) == 0);
}

struct record {
  int count, total;
  long id;
  double mean;
  float ratio;
};
static struct record *make_record(void) { return (struct record *)hide(malloc(sizeof(struct record))); }

CASE(printed_junk) {
  struct record *record = make_record();
  BUG(snprintf(line, sizeof line, "%d", record->count));
  BUG(snprintf(line, sizeof line, "%s %x", "total", record->total));
  BUG(snprintf(line, sizeof line, "%ld", record->id));
  BUG(snprintf(line, sizeof line, "%g", record->mean));
  BUG(snprintf(line, sizeof line, "%g", record->ratio));
  BUG(snprintf(line, sizeof line, "%zd", (ssize_t)record->total));
  BUG(snprintf(line, sizeof line, "%i", record->count + 3));
}

// Junk may have a zero byte, which would end the string early.
CASE(printed_junk_string) {
  char *text;
  do (text = hide(malloc(24)))[0] = 'a', text[16] = 0;
  while (strlen(text) < 16);
  BUG(snprintf(line, sizeof line, "%s", text));
}

CASE(printed_values) {
  struct record *record = make_record();
  record->count = 1;
  snprintf(line, sizeof line, "%d %p %x %lx", record->count, (void *)record, 0xcdcdcdcd, 0xcdcdcdcdcdcdcdcd);
  for (uint64_t value = 1, index = 0; index < 20000; index++) {
    value = value * 6364136223846793005 + 1;
    snprintf(line, sizeof line, "%x %lx %g", (unsigned)(value >> 32), value, (double)(float)value);
  }
}

__attribute__((noinline)) static void fill_name(char *name) {
  BUG(sprintf(name, "%s", long_text));
}

CASE(stack_writes) {
  struct {
    char name[8];
  } record;
  char padding[64], name[8];
  short number[1];
  hide(padding), set_input("abcdefghij abcdefghij\n");
  BUG(strcpy(hide(name), long_text));
  BUG(memcpy(hide(name) + 4, long_text, hide_size(5)));
  BUG(memset(hide(record.name), 0, hide_size(9)));
  BUG(sink = scanf("%s", hide(name)));
  BUG(sscanf("1 2", "%*d %d", (int *)hide(number)));
  BUG(gets(hide(name)));
}

CASE(write_in_callee) {
  char padding[64], name[20];
  hide(padding), fill_name(hide(name)), hide(name);
}

CASE(global_writes) {
  static char local_name[8];
  BUG(strcpy(hide(global_name), long_text));
  BUG(strncpy(hide(local_name), "a", hide_size(9)));
}

CASE(variable_reads) {
  char padding[64] = "", name[4] = {'a', 'b', 'c', 'd'};
  hide(padding);
  BUG(memcpy(line, hide(name), hide_size(5)));
  BUG(sink = strlen(hide(name)));
  BUG(sink = memcmp(hide(global_name), line, hide_size(9)));
}

CASE(heap_scans) {
  set_input("abcdefghij\n");
  BUG(sscanf("1 abcdefgh", "%d %[a-z]", &(int){0}, hide(malloc(8))));
  BUG(sscanf("1.5", "%lf", (double *)hide(malloc(4))));
  BUG(gets(hide(malloc(10))));
}

CASE(smashed_frame) {
  char name[8];
  memset(line, 'a', sizeof line - 1);
  strcpy(hide(name), line), _exit(0);
}

CASE(correct_calls) {
  char name[8], grid[3][5], *allocated;
  int number, consumed;
  strcpy(hide(name), "seven.."), memset(hide(grid), 0, hide_size(sizeof grid)), strcpy(hide(global_name), name);
  REQUIRE(snprintf(hide(name), 100, "%s", "short") == 5);
  REQUIRE(sscanf("12 abcdefghij x", "%d %7s%n%ms", &number, name, &consumed, &allocated) == 3 && consumed == 10);
  REQUIRE(sscanf("] 5", "%2$[]] %1$d %3$s", &number, name, hide(NULL)) == 2 && number == 5);
  for (size_t len = 1; len < 300; len += 37) {
    char variable_length[len];
    _Alignas(64) char aligned[70];
    memset(hide(variable_length), 0, len), memset(hide(aligned), 0, hide_size(sizeof aligned));
    if (len % 2) {
      char small[8];
      memset(hide(small), 0, hide_size(sizeof small));
    } else {
      char large[100];
      memset(hide(large), 0, hide_size(sizeof large));
    }
  }
}

// Exact checking.

__attribute__((noinline)) static volatile char *make_bytes(size_t size) { return hide(memset(malloc(size), 1, size)); }
static void use_up_routine_budget(void) {
  for (int index = 0; index < 20; index++) {
    volatile char *buffer = make_bytes(40);
    for (int offset = 0; offset < 40; offset++) buffer[offset] = 1;
  }
}

CASE(late_over_reads) {
  use_up_routine_budget();
  BUG(sink = make_bytes(7)[7]);
  for (volatile size_t size = 20; size < 28; size++) {
    volatile char *token = make_bytes(size);
    BUG(sink = token[size - (size != 27)]);
  }
}

CASE(over_read_after_input) {
  set_input("abcdefg");
  volatile char *text = make_bytes(7);
  REQUIRE(read(0, (char *)text, 7) == 7 && text[6] == 'g');
  BUG(sink = text[7]);
}

static void ignore_signal(int signal) { free((void *)make_bytes(signal)); }
CASE(interrupted_input) {
  set_input("a");
  sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL);
  ualarm(10000, 10000);
  char *text = (char *)make_bytes(7);
  REQUIRE(read(0, text, 7) == 1 && read(0, text, 7) == -1 && errno == EINTR && text[0] == 'a');
}

CASE(later_uses) {
  char *block = strcpy(malloc(32), "text");
  volatile char *freed = hide(block);
  free(block);
  BUG(sink = freed[0] + freed[1]);
  BUG(sink = freed[2]);
  BUG(sink = strlen((char *)freed));
  BUG(dprintf(open("/dev/null", O_WRONLY), "%s", (char *)freed));
  BUG(sink = freed[3]);
}
