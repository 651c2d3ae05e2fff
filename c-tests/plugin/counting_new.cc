// Replaces two of C++'s operators, as a tracer does: it counts, and calls the next definitions.
#include <dlfcn.h>
#include <new>

using std::size_t;

size_t counted_calls;

void *operator new(size_t size) {
    counted_calls++;
    return reinterpret_cast<void *(*)(size_t)>(dlsym(RTLD_NEXT, "_Znwm"))(size);
}

#pragma GCC diagnostic ignored "-Wsized-deallocation"
void operator delete(void *block) noexcept {
    counted_calls++;
    reinterpret_cast<void (*)(void *)>(dlsym(RTLD_NEXT, "_ZdlPv"))(block);
}

extern "C" bool plugin_new(size_t size) {
    try {
        operator delete[](operator new[](size));
        return true;
    } catch (const std::bad_alloc &) {
        return false;
    }
}
