//! The calling thread's `errno`.

pub fn get() -> i32 {
    // SAFETY: the C library returns this thread's own, always valid, location.
    unsafe { *libc::__errno_location() }
}

pub fn set(value: i32) {
    // SAFETY: the C library returns this thread's own, always valid, location.
    unsafe { *libc::__errno_location() = value }
}

/// Runs `work` and undoes whatever it did to `errno`.
pub fn preserve<T>(work: impl FnOnce() -> T) -> T {
    let saved = get();
    let result = work();
    set(saved);
    result
}

/// Fails an allocation with `code`.
#[cold]
#[inline(never)]
pub fn fail<T>(code: i32) -> Option<T> {
    set(code);
    None
}
