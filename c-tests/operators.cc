// C++'s operators in a program that replaces none. It uses no containers, so that where the C++
// library is linked in, as little of it as possible is there.
#include "test.h"

#include <dlfcn.h>
#include <new>
#include <sys/resource.h>

using std::nothrow;
constexpr auto LINE = std::align_val_t(64);

struct Form {
    void *(*allocate)(size_t);
    void (*release)(void *, size_t);
    size_t alignment;
    bool throws;
};

#define FORM(allocation, release, alignment, throws) \
    {[](size_t n) { return operator allocation; }, [](void *p, [[maybe_unused]] size_t n) { operator release; }, alignment, throws}

static constexpr Form FORMS[] = {
    FORM(new(n), delete(p), 16, true),
    FORM(new(n), delete(p, n), 16, true),
    FORM(new(n, nothrow), delete(p, nothrow), 16, false),
    FORM(new(n, LINE), delete(p, LINE), 64, true),
    FORM(new(n, LINE), delete(p, n, LINE), 64, true),
    FORM(new(n, LINE, nothrow), delete(p, LINE, nothrow), 64, false),
    FORM(new[](n), delete[](p), 16, true),
    FORM(new[](n), delete[](p, n), 16, true),
    FORM(new[](n, nothrow), delete[](p, nothrow), 16, false),
    FORM(new[](n, LINE), delete[](p, LINE), 64, true),
    FORM(new[](n, LINE), delete[](p, n, LINE), 64, true),
    FORM(new[](n, LINE, nothrow), delete[](p, LINE, nothrow), 64, false),
};

static void use_every_form() {
    FOR_EACH(form, FORMS) {
        context("form %td", form - FORMS);
        form->release(nullptr, 0);
        form->release(form->allocate(0), 0);
        for (size_t size : TIER_SIZES)
            for (int round = 0; round < 3; round++) {
                void *block = form->allocate(size);
                COMPARE(uintptr_t(block) % form->alignment, ==, 0);
                COMPARE(malloc_usable_size(memset(block, 1, 24)), >=, size);
                form->release(block, size);
            }
    }
}

CASE(every_form_allocates_and_frees, .ways = ON_KERF) {
    size_t before = kerf_stats().live;
    use_every_form();
    COMPARE(kerf_stats().live - before, <, MIB);
}

CASE(the_operators_are_kerfs, .ways = PRELOADED | SHARED) {
    Dl_info found;
    CHECK(dladdr(dlsym(RTLD_DEFAULT, "_Znwm"), &found));
    check_matches(found.dli_fname, "*/libkerf.so*");
}

static size_t too_much = size_t(1) << 58;
static int handler_calls;

static void check_failure(const Form *form) {
    context("form %td", form - FORMS);
    try {
        CHECK(form->allocate(OPAQUE(too_much)) == nullptr && !form->throws);
    } catch (const std::bad_alloc &error) {
        CHECK(form->throws);
        check_matches(error.what(), "std::bad_alloc");
    }
}

CASE(failure_calls_the_handler_until_there_is_none) {
    FOR_EACH(form, FORMS) {
        handler_calls = 0;
        std::set_new_handler([] {
            if (++handler_calls == 3)
                std::set_new_handler(nullptr);
        });
        check_failure(form);
        COMPARE(handler_calls, ==, 3);
    }
}

CASE(the_handler_may_throw) {
    static int alive;
    struct Counted : std::bad_alloc {
        Counted() { alive++; }
        ~Counted() override { alive--; }
    };
    std::set_new_handler([] {
        handler_calls++;
        throw Counted();
    });
    FOR_EACH(form, FORMS)
        check_failure(form);
    COMPARE(handler_calls, ==, COUNT(FORMS));
    COMPARE(alive, ==, 0);
}

CASE(the_handler_makes_room, .not_emulated = "qemu ignores a guest's memory limits") {
    static void *reserve;
    const rlimit limit{700 * MIB, 700 * MIB};
    CHECK(setrlimit(RLIMIT_AS, &limit) == 0);
    std::set_new_handler([] {
        CHECK(reserve);
        munmap(reserve, 400 * MIB);
        reserve = nullptr;
    });
    FOR_EACH(form, FORMS) {
        malloc_trim(0);
        reserve = mmap(nullptr, 400 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(reserve != MAP_FAILED);
        void *block = form->allocate(400 * MIB);
        CHECK(block && !reserve);
        form->release(block, 400 * MIB);
    }
}

// With kerf linked as a shared library, what is preloaded comes first, and calls kerf's as the next.
CASE(a_library_replaces_some, .ways = WITH_LOADER, .preloads = "c-tests/counting_new.so") {
    auto *calls = static_cast<size_t *>(dlsym(RTLD_DEFAULT, "counted_calls"));
    FOR_EACH(form, FORMS) {
        size_t before = *calls;
        form->release(form->allocate(100), 100);
        COMPARE(*calls - before, ==, form->alignment == 16 ? 2 : 0);
        check_failure(form);
    }
}

CASE(another_allocator_has_them_all, .ways = PRELOADED | ARCHIVE, .preloads = "c-tests/other_allocator.so") {
    use_every_form();
}
