// C++'s new and delete, used wrongly and rightly. -DREPLACED gives it two operators of its own.
#include "cases.h"

#include <new>
#include <string>

#ifdef REPLACED
static int outstanding;
void *operator new(size_t size) { return outstanding++, hide(malloc(size + 16)) + 16; }
void operator delete(void *block) noexcept { outstanding--, free(hide(block) - 16); }
void operator delete(void *block, size_t) noexcept { operator delete(block); }

CASE(others_are_routed) {
  char *array = hide(new char[10]);
  REQUIRE(outstanding == 1);
  delete[] array;
  REQUIRE(outstanding == 0);
}
#endif

namespace shapes {
struct Base {
  long id;
};
struct Derived : Base {
  long more[4];
};
template <class T>
T *make() {
  return reinterpret_cast<T *>(hide(new T));
}
}  // namespace shapes

struct First {
  virtual ~First() = default;
};
struct Second {
  virtual ~Second() = default;
};
struct Both : First, Second {};
struct alignas(128) Wide {
  char bytes[128];
};

namespace {
struct Local {
  Local() { free(shapes::make<int>()); }
};
}  // namespace

CASE(in_a_local_class) { Local(); }
CASE(new_then_free) { free(shapes::make<int>()); }
CASE(malloc_then_delete) { delete hide(malloc(1)); }
CASE(array_then_delete) { delete hide(new char[6]); }
CASE(counted_array_then_delete) { delete reinterpret_cast<std::string *>(hide(new std::string[3])); }
CASE(aligned_then_plain) { operator delete(shapes::make<Wide>()); }
CASE(plain_then_aligned) { operator delete[](hide(new char[6]), std::align_val_t{16}); }
CASE(deleted_as_its_base) { delete static_cast<shapes::Base *>(shapes::make<shapes::Derived>()); }

CASE(correct) {
  static std::string *volatile array = new std::string[3];
  static Second *volatile second = new Both;
  Wide *wide = shapes::make<Wide>();
  REQUIRE(array && second && reinterpret_cast<uintptr_t>(wide) % 128 == 0);
  delete wide;
  delete[] reinterpret_cast<Wide *>(hide(new Wide[2]));
  delete[] hide(new (std::nothrow) char[0]);
}

CASE(out_of_memory) {
  static bool was_asked;
  volatile size_t huge = size_t{1} << 60;
  REQUIRE(hide(new (std::nothrow) char[huge]) == nullptr);
  std::set_new_handler([] { was_asked = true, std::set_new_handler(nullptr); });
  try {
    hide(new char[huge]);
  } catch (const std::bad_alloc &) {
    REQUIRE(was_asked);
    return;
  }
  REQUIRE(false);
}

CASE(reports_failures) {
  for (int i = 0; i < 3; i++) try {
      delete shapes::make<int>();
    } catch (const std::bad_alloc &) {
      puts("threw");
    }
}
