//! glibc's names.

/// Exports one body under each of its names, and lists them all for `replace_in`.
#[doc(hidden)]
#[macro_export]
macro_rules! export_and_list {
    ($([$($(#[$only:meta])? $name:ident),+] $parameters:tt -> $result:ty $body:block)*) => {
        $($(
            $(#[$only])?
            #[unsafe(no_mangle)]
            unsafe extern "C" fn $name $parameters -> $result {
                // SAFETY: C's contract for each of these is that of the call that it makes.
                #[allow(unused_unsafe)]
                unsafe { $body }
            }
        )+)*

        /// Points the C library's own symbols here, for `RTLD_DEEPBIND` and for `dlsym` on that
        /// library, and those of any other allocator that kerf hides.
        pub fn replace_in(libc: &Symbols) {
            let targets = [$($($(#[$only])? (stringify!($name), $name as *const ()),)+)*];
            if !libc.object.comes_after_kerf() {
                return;
            }
            // This copies some 16 pages, which is a third of what kerf would add to a small tool's start.
            if clib::may_be_searched(libc) {
                // SAFETY: each does what glibc's does, and the library is never unloaded.
                unsafe { libc.redirect(&targets) };
            }
            hidden::take_over::<Served>(libc, &targets);
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! export_glibc_names {
    () => {
        use std::ffi::{c_int, c_void};

        use super::Served;
        use $crate::tool::Allocator;
        use $crate::tool::parts::{Mallinfo, Symbols, c, clib, control, hidden, libc, mcheck, replaced, report};

        type Pointer = *mut c_void;

        // musl's functions with `__libc_` names are its private heap's.
        $crate::export_and_list! {
            [malloc, #[cfg(target_env = "gnu")] __libc_malloc] (size: usize) -> Pointer { c::malloc::<Served>(size) }
            [calloc, #[cfg(target_env = "gnu")] __libc_calloc] (count: usize, size: usize) -> Pointer { c::calloc::<Served>(count, size) }
            [realloc, #[cfg(target_env = "gnu")] __libc_realloc] (block: Pointer, size: usize) -> Pointer { c::realloc::<Served>(block, size) }
            [reallocarray] (block: Pointer, count: usize, size: usize) -> Pointer {
                replaced::realloc::<Served>(block, count.saturating_mul(size))
            }
            [free, #[cfg(target_env = "gnu")] __libc_free, cfree] (block: Pointer) -> () { Served::free(block.cast()) }
            [free_sized] (block: Pointer, size: usize) -> () { replaced::free::<Served>(block.cast(), Some(size)) }
            [free_aligned_sized] (block: Pointer, _align: usize, size: usize) -> () {
                replaced::free::<Served>(block.cast(), Some(size))
            }
            [malloc_usable_size] (block: Pointer) -> usize { c::usable_size::<Served>(block) }

            [memalign, #[cfg(target_env = "gnu")] __libc_memalign] (align: usize, size: usize) -> Pointer { c::memalign::<Served>(align, size) }
            [aligned_alloc] (align: usize, size: usize) -> Pointer { c::aligned_alloc::<Served>(align, size) }
            [posix_memalign] (result: *mut Pointer, align: usize, size: usize) -> c_int {
                c::posix_memalign::<Served>(result, align, size)
            }
            [valloc, #[cfg(target_env = "gnu")] __libc_valloc] (size: usize) -> Pointer { c::valloc::<Served>(size) }
            [pvalloc, #[cfg(target_env = "gnu")] __libc_pvalloc] (size: usize) -> Pointer { c::pvalloc::<Served>(size) }

            [mallopt, #[cfg(target_env = "gnu")] __libc_mallopt] (parameter: c_int, value: c_int) -> c_int { control::mallopt(parameter, value) }
            [malloc_trim] (pad: usize) -> c_int { control::trim(pad) }
            [mallinfo, #[cfg(target_env = "gnu")] __libc_mallinfo] () -> Mallinfo<c_int> { report::mallinfo() }
            [mallinfo2] () -> Mallinfo<usize> { report::mallinfo2() }
            [malloc_stats] () -> () { report::malloc_stats() }
            [malloc_info] (options: c_int, stream: *mut libc::FILE) -> c_int { report::malloc_info(options, stream) }

            [mcheck, mcheck_pedantic] (_handler: Pointer) -> c_int { mcheck::mcheck() }
            [mcheck_check_all] () -> () {}
            [mprobe] (block: Pointer) -> c_int { mcheck::mprobe::<Served>(block) }
        }
    };
}
