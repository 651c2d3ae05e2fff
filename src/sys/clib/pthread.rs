//! The thread functions that moved from libpthread into libc with glibc 2.34.
//!
//! To name their versions would stop `libkerf.so` from loading on an older glibc, and to need
//! libpthread would slow every `exec`. So it does neither, and finds them once there are threads.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::Relaxed};

use libc::{pthread_key_t as Key, pthread_mutex_t as Mutex, pthread_mutexattr_t as Attributes};

use crate::sys::{clib, elf, tls};

pub type Destructor = unsafe extern "C" fn(*mut c_void);

macro_rules! functions {
    ($($name:ident: fn($($parameter:ty),*);)*) => {
        #[derive(Clone, Copy)]
        pub struct Functions {
            $(pub $name: unsafe extern "C" fn($($parameter),*) -> c_int,)*
        }

        /// `None` on an old glibc until a second thread has asked.
        pub fn functions() -> Option<Functions> {
            if !is_ready() {
                return None;
            }
            Some(Functions {$($name: {
                static FOUND: AtomicPtr<()> = AtomicPtr::new(ptr::null_mut());
                let imported = $crate::table_entry!(stringify!($name), "");
                let function = find(imported, stringify!($name), &FOUND)?;
                // SAFETY: this is the function's type.
                unsafe {
                    std::mem::transmute::<*mut (), unsafe extern "C" fn($($parameter),*) -> c_int>(function)
                }
            },)*})
        }
    };
}

/// Makes a library's imports of these, and of what else an old glibc lacks, weak and unversioned.
/// It needs link-time optimisation, to be in one object file with them, and GNU ld.
#[doc(hidden)]
#[macro_export]
macro_rules! load_on_old_glibc {
    () => {
        $crate::load_on_old_glibc! {
            pthread_key_create pthread_key_delete pthread_setspecific
            pthread_mutexattr_init pthread_mutexattr_setrobust
            pthread_mutex_trylock pthread_mutex_consistent
            pthread_create pthread_detach __libc_single_threaded __rseq_offset
        }
    };
    ($($name:ident)+) => {
        #[cfg(target_env = "gnu")]
        std::arch::global_asm!($(
            concat!(".weak ", stringify!($name)),
            concat!(".symver ", stringify!($name), ", ", stringify!($name), "@"),
        )+);
    };
}

functions! {
    pthread_key_create: fn(*mut Key, Option<Destructor>);
    pthread_key_delete: fn(Key);
    pthread_setspecific: fn(Key, *const c_void);
    pthread_mutexattr_init: fn(*mut Attributes);
    pthread_mutexattr_setrobust: fn(*mut Attributes, c_int);
    pthread_mutex_trylock: fn(*mut Mutex);
    pthread_mutex_consistent: fn(*mut Mutex);
}

/// libpthread may be absent, or waiting for its constructor, until a second thread shows up.
fn is_ready() -> bool {
    static READY: AtomicBool = AtomicBool::new(false);
    static FIRST_THREAD: AtomicUsize = AtomicUsize::new(0);
    if !READY.load(Relaxed) {
        let this = tls::thread_pointer();
        let first = FIRST_THREAD.compare_exchange(0, this, Relaxed, Relaxed);
        if clib::glibc_version() >= 34 || first.is_err_and(|first| first != this) {
            READY.store(true, Relaxed);
        }
    }
    READY.load(Relaxed)
}

/// An import is null if libpthread came later, with a plugin. It is never unloaded.
#[inline(always)]
fn find(imported: *const (), name: &str, found: &AtomicPtr<()>) -> Option<*mut ()> {
    if !imported.is_null() {
        return Some(imported.cast_mut());
    }
    in_libpthread(name, found)
}

#[cold]
#[inline(never)]
fn in_libpthread(name: &str, found: &AtomicPtr<()>) -> Option<*mut ()> {
    if found.load(Relaxed).is_null() {
        let address = elf::find_map(|object| {
            let symbols = object.symbols()?;
            (symbols.soname() == b"libpthread.so.0").then(|| symbols.address(name))?
        })?;
        found.store(ptr::with_exposed_provenance_mut(address), Relaxed);
    }
    Some(found.load(Relaxed))
}
