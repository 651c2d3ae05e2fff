// Prints the path of the library whose malloc this process calls.
#include <dlfcn.h>
#include <stdio.h>

int main(void) {
  Dl_info library;
  return !dladdr(dlsym(RTLD_DEFAULT, "malloc"), &library) || puts(library.dli_fname) < 0;
}
