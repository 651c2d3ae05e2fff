// A program that replaces some of C++'s operators, for which kerf's stand aside.
#include "test.h"

#include <new>
#include <string>
#include <thread>
#include <vector>

static size_t own_news, own_deletes;

[[gnu::noinline]] void *operator new(size_t size) {
    own_news++;
    if (void *block = malloc(size))
        return block;
    throw std::bad_alloc();
}

#pragma GCC diagnostic ignored "-Wsized-deallocation"
[[gnu::noinline]] void operator delete(void *block) noexcept {
    own_deletes++;
    free(block);
}

CASE(other_forms_use_the_programs_operators) {
    own_news = own_deletes = 0;
    operator delete[](operator new[](40));
    operator delete(operator new(40, std::nothrow), 40);
    operator delete[](operator new[](40, std::nothrow), 40);
    COMPARE(own_news, ==, 3);
    COMPARE(own_deletes, ==, 3);
}

CASE(every_delete_without_alignment_is_the_programs) {
    own_deletes = 0;
    operator delete(operator new(40), std::nothrow);
    operator delete[](operator new[](40), std::nothrow);
    operator delete(operator new(40, std::align_val_t(64)), 40, std::align_val_t(64));
    COMPARE(own_deletes, ==, 2);
}

static std::align_val_t deleted_alignment;

[[gnu::noinline]] void operator delete[](void *block, std::align_val_t alignment) noexcept {
    deleted_alignment = alignment;
    free(block);
}

CASE(a_plainer_form_is_told_the_alignment) {
    operator delete[](operator new[](40, std::align_val_t(128)), 40, std::align_val_t(128));
    COMPARE(deleted_alignment, ==, 128);
    operator delete[](operator new[](40, std::align_val_t(256), std::nothrow), std::align_val_t(256), std::nothrow);
    COMPARE(deleted_alignment, ==, 256);
}

CASE(aligned_new) {
    for (size_t alignment = 32; alignment <= MIB; alignment *= 2)
        for (size_t size : TIER_SIZES) {
            void *block = operator new(size, std::align_val_t(alignment));
            COMPARE(uintptr_t(block) % alignment, ==, 0);
            operator delete(block, size, std::align_val_t(alignment));
        }
}

CASE(failure_calls_the_handler_then_throws) {
    static int handler_calls;
    const size_t impossible = OPAQUE(size_t(1) << 58);
    std::set_new_handler([] {
        if (++handler_calls == 2)
            std::set_new_handler(nullptr);
    });
    try {
        fail("new gave %p", operator new(impossible, std::align_val_t(64)));
    } catch (const std::bad_alloc &) {
        COMPARE(handler_calls, ==, 2);
    }
    CHECK(operator new[](impossible, std::nothrow) == nullptr);
}

struct AllocatesToTheEnd {
    std::vector<std::string> lines{100, std::string(300, 'x')};

    ~AllocatesToTheEnd() {
        lines.resize(5000, lines.front());
        say("%zu", lines.back().size());
    }
};

CASE(destructors_of_thread_locals_and_statics, .prints = "300\n300\n300\n") {
    static AllocatesToTheEnd in_process;
    auto make_thread_local = [] { thread_local AllocatesToTheEnd in_thread; };
    std::thread(make_thread_local).join();
    make_thread_local();
}
