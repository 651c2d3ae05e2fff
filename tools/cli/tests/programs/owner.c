// Prints the file that serves malloc. With OWN_MALLOC it defines its own.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

#ifdef OWN_MALLOC
void *__libc_malloc(size_t size);
void *malloc(size_t size) { return __libc_malloc(size); }
#endif

int main(void) {
#ifdef STATIC
  return puts("static") < 0;
#else
  Dl_info info;
  return !dladdr(dlsym(RTLD_DEFAULT, "malloc"), &info) || puts(info.dli_fname) < 0;
#endif
}
