//! The names of pools, counted blocks and compaction. `include/kerf.h` has these too.

#[doc(hidden)]
#[macro_export]
macro_rules! export_toolbox_names {
    () => {
        use std::ffi::c_void;
        use std::ptr::NonNull;

        use super::Served;
        use $crate::tool::Allocator;
        use $crate::tool::parts::counted::{self, Counted};
        use $crate::tool::parts::{Call, Pool, c::or_null};

        type ServedPool = Pool<Served>;

        #[inline(always)]
        fn call<T>(name: &'static str, pointer: *const T) -> Call {
            let pointer = pointer.expose_provenance();
            Call { name, pointer }
        }

        /// Objects that are freed together. One thread may use a pool at a time.
        pub struct kerf_pool;

        /// A pool for objects of any size. Like every call here that allocates, it returns NULL with errno
        /// set to ENOMEM when there is no memory.
        #[unsafe(no_mangle)]
        pub extern "C" fn kerf_pool_create() -> *mut kerf_pool {
            or_null(ServedPool::create())
        }

        /// A pool for objects of one size, which can also be freed singly. Here and below, an alignment
        /// that is not a power of two gives EINVAL.
        #[unsafe(no_mangle)]
        pub extern "C" fn kerf_pool_create_fixed(size: usize, alignment: usize) -> *mut kerf_pool {
            or_null(ServedPool::create_fixed(size, alignment))
        }

        /// An object aligned to 16 bytes, or as its fixed-size pool's are. Such a pool refuses a larger
        /// size or alignment than its own with EINVAL.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_pool_alloc(pool: *mut kerf_pool, size: usize) -> *mut c_void {
            // SAFETY: by the header's contract.
            let pool = unsafe { ServedPool::of(call("kerf_pool_alloc", pool)) };
            or_null(pool.allocate(size, pool.usual_align()))
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_pool_alloc_aligned(
            pool: *mut kerf_pool,
            size: usize,
            alignment: usize,
        ) -> *mut c_void {
            // SAFETY: by the header's contract.
            let pool = unsafe { ServedPool::of(call("kerf_pool_alloc_aligned", pool)) };
            or_null(pool.allocate(size, alignment))
        }

        /// Frees one object of a fixed-size pool. NULL is ignored.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_pool_free(pool: *mut kerf_pool, object: *mut c_void) {
            if !object.is_null() {
                // SAFETY: by the header's contract.
                unsafe { ServedPool::of(call("kerf_pool_free", pool)) }
                    .free(call("kerf_pool_free", object));
            }
        }

        /// Frees every object. The pool can be used again.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_pool_reset(pool: *mut kerf_pool) {
            // SAFETY: by the header's contract.
            unsafe { ServedPool::of(call("kerf_pool_reset", pool)) }.reset();
        }

        /// Frees every object and the pool. NULL is ignored.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_pool_destroy(pool: *mut kerf_pool) {
            if !pool.is_null() {
                // SAFETY: by the header's contract.
                unsafe { ServedPool::destroy(call("kerf_pool_destroy", pool)) };
            }
        }

        /// Runs once, in the thread that releases a counted block last.
        pub type kerf_destructor = Option<unsafe extern "C" fn(block: *mut c_void)>;

        /// Refers to a counted block without keeping it alive.
        pub struct kerf_weak;

        /// A block with a count of 1, aligned to 16 bytes. `destructor` may be NULL. Any thread may use a
        /// reference that it holds, and every call below passes over NULL.
        #[unsafe(no_mangle)]
        pub extern "C" fn kerf_rc_alloc(size: usize, destructor: kerf_destructor) -> *mut c_void {
            or_null(counted::allocate::<Served>(size, destructor))
        }

        /// # Safety
        /// The caller holds the reference.
        #[inline(always)]
        unsafe fn strong(name: &'static str, block: *const c_void) -> Option<Counted> {
            // SAFETY: by the caller's contract.
            (!block.is_null()).then(|| unsafe { Counted::of_strong::<Served>(call(name, block)) })
        }

        /// # Safety
        /// The caller holds the reference.
        #[inline(always)]
        unsafe fn weak(name: &'static str, reference: *const kerf_weak) -> Option<Counted> {
            (!reference.is_null()).then(|| {
                // SAFETY: by the caller's contract.
                unsafe { Counted::of_weak::<Served>(call(name, reference)) }
            })
        }

        /// Adds one to the count, and returns `block`.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_rc_retain(block: *mut c_void) -> *mut c_void {
            // SAFETY: by the header's contract.
            unsafe { strong("kerf_rc_retain", block) }.map_or(block, Counted::retain)
        }

        /// Takes one from the count. At zero, runs the destructor and frees the block.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_rc_release(block: *mut c_void) {
            // SAFETY: by the header's contract.
            unsafe { strong("kerf_rc_release", block).inspect(|block| block.release::<Served>()) };
        }

        /// The count, which other owners may be changing.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_rc_count(block: *const c_void) -> usize {
            // SAFETY: by the header's contract.
            unsafe { strong("kerf_rc_count", block) }.map_or(0, Counted::count)
        }

        /// A new weak reference. The block's memory is kept until the last of these is dropped.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_rc_weak(block: *mut c_void) -> *mut kerf_weak {
            // SAFETY: by the header's contract.
            or_null(unsafe { strong("kerf_rc_weak", block) }.map(Counted::downgrade))
        }

        /// The block, retained, or NULL if its count has reached zero.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_rc_upgrade(reference: *mut kerf_weak) -> *mut c_void {
            // SAFETY: by the header's contract.
            let counted = unsafe { weak("kerf_rc_upgrade", reference) };
            counted.and_then(Counted::upgrade).unwrap_or_default()
        }

        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_rc_drop_weak(reference: *mut kerf_weak) {
            // SAFETY: by the header's contract.
            unsafe {
                weak("kerf_rc_drop_weak", reference).inspect(|block| block.drop_weak::<Served>())
            };
        }

        /// Moves a block from malloc out of a sparse part of the heap if that helps to release the part,
        /// and returns where the block now is. Its bytes, size and alignment are kept. It cannot fail, and
        /// returns NULL only for NULL.
        #[unsafe(no_mangle)]
        pub unsafe extern "C" fn kerf_relocate(block: *mut c_void) -> *mut c_void {
            // SAFETY: by the header's contract.
            or_null(NonNull::new(block).map(|block| unsafe { Served::relocate(block.cast()) }))
        }
    };
}
