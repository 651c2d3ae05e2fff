// Bad and good arguments to the C library. Each bad one is on a line of its own.
#include "cases.h"

#include <dirent.h>
#include <fcntl.h>
#include <stdarg.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <wchar.h>

static char line[400];
static volatile long seen;
static int ends[2];

#define USE(call) (seen = (long)(call))

static char *freed(void) {
  char *block = strcpy(malloc(32), "/dev/null"), *copy = hide(block);
  free(block);
  return copy;
}

// 16 bytes with no terminator.
static char *full(void) { return hide(memset(malloc(16), 'a', 16)); }
static const char *const longer = "aaaaaaaaaaaaaaaaaaaaaaaa";

static int through_a_list(char *to, size_t size, const char *format, ...) {
  va_list list;
  va_start(list, format);
  int len = vsnprintf(to, size, format, list);
  va_end(list);
  return len;
}

static void open_sockets(void) {
  REQUIRE(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
  REQUIRE(write(ends[0], line, sizeof line) == sizeof line);
}

static struct iovec *parts(char *second, size_t len) {
  static struct iovec both[2];
  both[0] = (struct iovec){line, 1}, both[1] = (struct iovec){second, len};
  return both;
}

CASE(freed_reads) {
  struct stat status;
  open_sockets();
  USE(strcmp(freed(), "/dev"));
  USE(strncasecmp("/DEV", freed(), 3));
  USE(memcmp(line, freed(), 4));
  USE(strchr(freed(), 'n'));
  USE(strrchr(freed(), 'n'));
  USE(strstr(longer, freed()));
  USE(strspn(freed(), "/"));
  USE(strdup(freed()));
  USE(atoi(freed()));
  USE(wcslen((wchar_t *)freed()));
  USE(snprintf(line, sizeof line, "%d %f %Lf %-*.3s", 1, 2.0, 3.0L, 4, freed()));
  USE(snprintf(line, sizeof line, "%d%d%d%d%d%d%d%d %Lg %s", 1, 2, 3, 4, 5, 6, 7, 8, 9.0L, freed()));
  USE(snprintf(line, sizeof line, "%2$.5s %1$g", 1.0, freed()));
  USE(through_a_list(line, sizeof line, "%g%g%g%g%g%g%g%g%g %.9s", 1., 2., 3., 4., 5., 6., 7., 8., 9., freed()));
  USE(dprintf(ends[0], "%.4s", freed()));
  USE(fputs(freed(), fopen("/dev/null", "w")));
  USE(fopen(freed(), "r"));
  USE(open(freed(), O_RDONLY));
  USE(stat(freed(), &status));
  USE(opendir(freed()));
  USE(rename("/no/such/file", freed()));
  USE(send(ends[0], freed(), 4, 0));
  USE(writev(ends[0], parts(freed(), 4), 2));
  USE(sendmsg(ends[0], &(struct msghdr){.msg_iov = parts(freed(), 4), .msg_iovlen = 2}, 0));
}

CASE(long_reads) {
  USE(strcmp(full(), longer));
  USE(strncmp(longer, full(), 17));
  USE(memcmp(full(), "differs at the start", 17));
  USE(memchr(full(), 'b', 17));
  USE(strnlen(full(), 17));
  USE(snprintf(line, sizeof line, "%.*s", 17, full()));
  USE(access(full(), F_OK));
}

CASE(long_writes) {
  open_sockets();
  USE(recv(ends[1], full(), 17, 0));
  USE(readv(ends[1], parts(full(), 17), 2));
  USE(recvmsg(ends[1], &(struct msghdr){.msg_iov = parts(full(), 17), .msg_iovlen = 2}, 0));
  USE(fread(full(), 1, 17, fopen("/dev/zero", "r")));
  USE(fgets(full(), 17, fopen("/dev/zero", "r")));
  USE(readlink("/proc/self/exe", full(), 17));
  USE(sprintf(full(), "%.16s", longer));
  USE(through_a_list(full(), 17, "%20g", 1.0));
}

// A copy of a known length may be done without a call.
static size_t opaque(size_t len) { return (size_t)hide((char *)len); }

CASE(overlaps) {
  char *text = strcpy(calloc(1, 64), longer);
  USE(memcpy(text, text + 8, opaque(9)));
  USE(memcpy(line + 1, line, opaque(2)));
  USE(strcpy(text, hide(text + 1)));
}

CASE(correct) {
  char *text = strcpy(calloc(1, 64), "abc");
  memcpy(text, hide(text), 8), memcpy(text + 8, text, 8), memmove(text + 1, text, 8);
  REQUIRE(strcmp(full(), "ab") < 0 && strncmp(full(), longer, 16) == 0 && strnlen(full(), 16) == 16);
  REQUIRE(memchr(full(), 'a', 100) && strchr(full(), 'a') && strlen(strndup(full(), 16)) == 16);
  REQUIRE(memcmp(freed(), line, 0) == 0);
  REQUIRE(open(hide((char *)8), O_RDONLY) == -1 && errno == EFAULT);
  REQUIRE(writev(1, (struct iovec *)hide(NULL), 1) == -1 && errno == EFAULT);
  REQUIRE(snprintf(full(), 100, "%.15s", longer) == 15 && snprintf(full(), 16, "%s", hide((char *)longer)) == 24);
  REQUIRE(snprintf(line, sizeof line, "%p %%s %.0s", freed(), freed()) > 0);
  errno = ENOENT;
  sprintf(text, "%.2s %.*s %s %g %Lg %ls %d%d%d %m", full(), 3, full(), hide(NULL), 1.5, 2.5L, L"w", 1, 2, 3);
  REQUIRE(strcmp(text, "aa aaa (null) 1.5 2.5 w 123 No such file or directory") == 0);
}
