// A C++ library for a C program to load.
#include <new>

static int handler_calls;

// Returns how often the handler ran before std::bad_alloc was thrown, or -1 if it was not.
extern "C" int plugin_new(std::size_t size) {
    std::set_new_handler([] {
        handler_calls++;
        std::set_new_handler(nullptr);
    });
    try {
        operator delete[](operator new[](size));
        return -1;
    } catch (const std::bad_alloc &) {
        return handler_calls;
    }
}
