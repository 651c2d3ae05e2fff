//! kerf's own names. `include/kerf.h` is generated from this file, comments and all.

#[doc(hidden)]
#[macro_export]
macro_rules! export_kerf_names {
    () => {
        use std::ffi::{c_char, c_int, c_void};
        use std::ops::ControlFlow;

        use super::Served;
        use $crate::tool::parts::{c, walk};
        use $crate::tool::{Allocator, Entry, State, Tier};

        /// The library's version, such as "1.2.3".
        #[unsafe(no_mangle)]
        pub extern "C" fn kerf_version() -> *const c_char {
            concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
        }

        /// kerf's malloc, even where the process's is another. The four calls below are its companions.
        #[unsafe(no_mangle)]
        pub extern "C" fn kerf_malloc(size: usize) -> *mut c_void {
            c::malloc::<Served>(size)
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn kerf_calloc(count: usize, size: usize) -> *mut c_void {
            c::calloc::<Served>(count, size)
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_realloc(block: *mut c_void, size: usize) -> *mut c_void {
            // SAFETY: by C's contract for `realloc`.
            unsafe { c::realloc::<Served>(block, size) }
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_free(block: *mut c_void) {
            // SAFETY: by C's contract for `free`.
            unsafe { Served::free(block.cast()) }
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_malloc_usable_size(block: *mut c_void) -> usize {
            // SAFETY: by glibc's contract for `malloc_usable_size`.
            unsafe { c::usable_size::<Served>(block) }
        }

        /// The heap's memory, in bytes.
        #[repr(C)]
        pub struct kerf_stats_t {
            /// In blocks that are in use, with their overhead, or in other threads' caches.
            pub live: usize,
            /// Free, and not yet returned to the kernel.
            pub idle: usize,
            /// Live, idle and the heap's own records. Pages that were never touched count too.
            pub resident: usize,
            /// Address space.
            pub mapped: usize,
        }

        #[unsafe(no_mangle)]
        pub extern "C" fn kerf_stats() -> kerf_stats_t {
            let $crate::Stats {
                live,
                idle,
                resident,
                mapped,
            } = $crate::stats();
            kerf_stats_t {
                live,
                idle,
                resident,
                mapped,
            }
        }

        #[repr(C)]
        pub enum kerf_state {
            KERF_USED,
            KERF_FREE,
            /// Free, with its whole pages returned to the kernel.
            KERF_PURGED,
        }

        #[repr(C)]
        #[allow(dead_code)]
        pub enum kerf_tier {
            /// One of a slab's equal slots.
            KERF_RUN,
            /// A boundary-tag chunk.
            KERF_CHUNK,
            /// A block with a mapping of its own.
            KERF_MAPPED,
            /// No longer reported: free pages are chunks.
            KERF_POOL,
        }

        #[repr(C)]
        pub struct kerf_block {
            pub address: *mut c_void,
            /// What malloc_usable_size would say; 0 unless the block is used.
            pub size: usize,
            /// The bytes set aside for it, overhead included.
            pub room: usize,
            pub state: kerf_state,
            pub tier: kerf_tier,
            /// The number of its arena, or -1.
            pub arena: c_int,
        }

        /// Returns 0 to go on, and anything else to end the walk.
        pub type kerf_visitor =
            unsafe extern "C" fn(block: *const kerf_block, context: *mut c_void) -> c_int;

        /// Visits every block, used or free, in address order. Returns what `visit` returned last, or -1
        /// with errno set if there is no memory for the walk. `visit` may allocate and free; a block that
        /// changes during the walk is reported as it was at some moment of it.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_heap_walk(
            visit: kerf_visitor,
            context: *mut c_void,
        ) -> c_int {
            // SAFETY: the caller vouches for `visit`.
            let outcome = walk::walk(|entry| match unsafe { visit(&describe(entry), context) } {
                0 => ControlFlow::Continue(()),
                status => ControlFlow::Break(status),
            });
            outcome.map_or(-1, |outcome| outcome.break_value().unwrap_or(0))
        }

        fn describe(entry: &Entry) -> kerf_block {
            kerf_block {
                address: std::ptr::with_exposed_provenance_mut(entry.address),
                size: entry.size,
                room: entry.room,
                state: match entry.state {
                    State::Used => kerf_state::KERF_USED,
                    State::Free => kerf_state::KERF_FREE,
                    State::Purged => kerf_state::KERF_PURGED,
                },
                tier: match entry.tier {
                    Tier::Run => kerf_tier::KERF_RUN,
                    Tier::Chunk => kerf_tier::KERF_CHUNK,
                    Tier::Mapped => kerf_tier::KERF_MAPPED,
                },
                arena: entry.arena.map_or(-1, |number| number as c_int),
            }
        }
    };
}
