// A kerf pool as a memory resource, for the std::pmr containers. Needs C++17.
#ifndef KERF_HPP
#define KERF_HPP

#include <cstddef>
#include <memory_resource>
#include <new>

#include "kerf.h"

namespace kerf {

// Owns a pool. Deallocation does nothing: memory comes back on release() and on destruction.
// One thread may use it at a time.
class pool_resource final : public std::pmr::memory_resource {
public:
    pool_resource() : pool_(or_throw(kerf_pool_create())) {}
    ~pool_resource() override { kerf_pool_destroy(pool_); }
    pool_resource(const pool_resource &) = delete;
    pool_resource &operator=(const pool_resource &) = delete;

    // Frees everything that was allocated, and runs no destructor.
    void release() noexcept { kerf_pool_reset(pool_); }

    // For C code that is to allocate from the same pool.
    kerf_pool *pool() const noexcept { return pool_; }

private:
    template <typename T> static T *or_throw(T *pointer) {
        if (!pointer)
            throw std::bad_alloc();
        return pointer;
    }

    void *do_allocate(std::size_t size, std::size_t alignment) override {
        return or_throw(kerf_pool_alloc_aligned(pool_, size, alignment));
    }
    void do_deallocate(void *, std::size_t, std::size_t) override {}
    bool do_is_equal(const std::pmr::memory_resource &other) const noexcept override { return this == &other; }

    kerf_pool *pool_;
};

} // namespace kerf

#endif
