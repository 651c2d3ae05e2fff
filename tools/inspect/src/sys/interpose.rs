//! Exporting functions that hide the C library's, and finding the hidden ones.

/// Exports C functions in whose bodies the first name given is the definition that each one hides,
/// which is `name::original()` elsewhere. Its first use asks the loader.
/// Also defines `find_originals`, after which none of them asks the loader, and `step_aside`, after
/// which each is one jump to its original.
///
/// A body that a thread may be cancelled in holds nothing that needs dropping.
macro_rules! interpose {
    ($original:ident; $(
        $(#[$attribute:meta])*
        fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block
    )*) => {
        $(
            pub mod $name {
                #[allow(unused_imports, reason = "the types of some need none")]
                use super::*;

                #[inline(always)]
                pub fn original() -> unsafe extern "C" fn($($type),*) $(-> $result)? {
                    // SAFETY: this is the function's type.
                    unsafe { std::mem::transmute(address()) }
                }

                #[inline(always)]
                pub fn address() -> usize {
                    FOUND.get(concat!(stringify!($name), "\0"))
                }

                pub static FOUND: $crate::sys::Next = $crate::sys::Next::new();
                #[allow(unused_imports, reason = "few functions have a shortcut")]
                pub use super::bodies::$name as body;

                pub static ROUTE: std::sync::atomic::AtomicPtr<()> =
                    std::sync::atomic::AtomicPtr::new(super::bodies::$name as *mut ());
            }

            $(#[$attribute])*
            #[allow(suspicious_runtime_symbol_definitions, reason = "they are passed as C's types are")]
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
                type Route = unsafe extern "C" fn($($type),*) $(-> $result)?;
                let route = $name::ROUTE.load(std::sync::atomic::Ordering::Relaxed);
                // SAFETY: the body and the original both have this type and this contract.
                unsafe { std::mem::transmute::<*mut (), Route>(route)($($argument),*) }
            }
        )*

        mod bodies {
            use super::*;
            $(
                #[inline(never)]
                pub unsafe extern "C" fn $name($($argument: $type),*) $(-> $result)? {
                    let $original = super::$name::original();
                    // SAFETY: the function's C contract is that of the body.
                    #[allow(unused_unsafe)]
                    unsafe { $body }
                }
            )*
        }

        #[allow(dead_code, reason = "some functions are needed by every tool")]
        pub fn step_aside() {
            $($name::ROUTE.store($name::address() as *mut (), std::sync::atomic::Ordering::Relaxed);)*
        }

        #[allow(dead_code, reason = "some functions are never called by a signal handler")]
        pub fn find_originals() {
            $($name::address();)*
        }
    };
}
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub(crate) use interpose;

use crate::sys;

pub struct Next(AtomicUsize);

impl Next {
    pub const fn new() -> Self {
        Self(AtomicUsize::new(0))
    }

    /// `name` ends with a zero byte.
    #[inline(always)]
    pub fn get(&self, name: &str) -> usize {
        match self.0.load(Relaxed) {
            0 => self.find(name),
            found => found,
        }
    }

    /// Zero until [`Self::get`] has been called.
    #[inline(always)]
    pub fn as_known(&self) -> usize {
        self.0.load(Relaxed)
    }

    #[cold]
    #[inline(never)]
    fn find(&self, name: &str) -> usize {
        // SAFETY: the name is terminated.
        let found = unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr().cast()) } as usize;
        if found == 0 {
            sys::fatal(format_args!("the C library lacks {name}"));
        }
        self.0.store(found, Relaxed);
        found
    }
}
