//! A hook that runs as a thread ends: the destructor of a pthread key.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

use super::pthread::{self, Destructor, Functions};
use crate::sys::errno;

static HOOK: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
/// One more than the key, once there is one. Its maker's AcqRel pairs with its users' Acquire.
static KEY: AtomicU32 = AtomicU32::new(0);

/// The key is made now if possible, while a low one, which is set without allocating, can be had.
pub fn set_hook(hook: Destructor) {
    HOOK.store(hook as *mut (), Relaxed);
    pthread::functions().and_then(key);
}

/// Has the hook run when the calling thread ends. This may allocate.
pub fn watch_this_thread() {
    if let Some(functions) = pthread::functions()
        && let Some(key) = key(functions)
    {
        let anything = NonNull::dangling().as_ptr();
        // SAFETY: the key is kerf's own.
        errno::preserve(|| unsafe { (functions.pthread_setspecific)(key, anything) });
    }
}

/// For a Rust library with kerf inside, which may be unloaded while threads are still watched.
pub extern "C" fn forget_hook() {
    HOOK.store(ptr::null_mut(), Relaxed);
    if let Some(key) = KEY.swap(0, Acquire).checked_sub(1)
        && let Some(functions) = pthread::functions()
    {
        // SAFETY: the key is kerf's own, and is no longer set.
        unsafe { (functions.pthread_key_delete)(key) };
    }
}

fn key(functions: Functions) -> Option<libc::pthread_key_t> {
    if KEY.load(Acquire) == 0 {
        let mut key = 0;
        // SAFETY: only a `Destructor` or null is stored, and a key that lost the race is unused.
        unsafe {
            let hook = std::mem::transmute::<*mut (), Option<Destructor>>(HOOK.load(Relaxed))?;
            if (functions.pthread_key_create)(&mut key, Some(hook)) == 0
                && KEY.compare_exchange(0, key + 1, AcqRel, Acquire).is_err()
            {
                (functions.pthread_key_delete)(key);
            }
        }
    }
    KEY.load(Acquire).checked_sub(1)
}
