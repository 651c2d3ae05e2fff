//! C++'s twenty operators `new` and `delete`.
//!
//! Each is the heap's fast path behind one test of a flag. If anyone has replaced an operator, or
//! `malloc` itself, they all stand aside: they then do what the standard says of the C++ library's
//! own, which is to pass each form on to a plainer one, and the plainest to `malloc` and `free`.

mod form;
mod landing;
mod routes;
mod runtime;
mod slow;

use std::hint::cold_path;
use std::ptr::NonNull;

use crate::api::{Allocator, Kerf, Site};
use crate::size::ALIGN;
pub use form::Form;
pub use routes::{Linked, is_cxx_library, note_initial_objects};

/// An allocator that serves the operators. A tool can tell them from `malloc` and `free` here.
pub trait Operators: Allocator {
    /// `align` is a power of two.
    #[inline(always)]
    fn new_object(
        _is_array: bool,
        size: usize,
        align: Option<usize>,
        site: Site,
    ) -> Option<NonNull<u8>> {
        match align {
            Some(align) => Self::allocate_aligned(size, align),
            None => Self::allocate_for(size, site),
        }
    }

    /// # Safety
    /// As for `free`.
    #[inline(always)]
    unsafe fn delete_object(
        _is_array: bool,
        _is_aligned: bool,
        block: *mut u8,
        size: Option<usize>,
    ) {
        // SAFETY: by the caller's contract.
        unsafe {
            match size {
                Some(size) => Self::free_sized(block, size),
                None => Self::free(block),
            }
        }
    }
}

impl Operators for Kerf {}

/// A library that exports the operators.
pub trait Library {
    type Served: Operators;

    fn linked() -> Linked;
}

/// `second` is the alignment, in the forms that have one.
///
/// # Safety
/// The arguments are those of `form`.
#[inline(always)]
pub unsafe fn new<L: Library>(form: Form, size: usize, second: usize) -> *mut u8 {
    let align = if form.has(Form::ALIGNED) {
        second
    } else {
        ALIGN
    };
    let site = Site::of(crate::sys::return_address());
    if routes::are_direct()
        && align.is_power_of_two()
        && let Some(block) = L::Served::allocate_at_once(size, align, site)
    {
        return block.as_ptr();
    }
    cold_path();
    // SAFETY: by the caller's contract. This is a jump, so an exception finds no frame here.
    unsafe { slow::new::<L>(size, align, form, site) }
}

/// # Safety
/// The arguments are those of `form`.
#[inline(always)]
pub unsafe fn delete<L: Library>(form: Form, block: *mut u8, second: usize, third: usize) {
    // SAFETY: by the caller's contract.
    unsafe {
        if !routes::are_direct() {
            cold_path();
            return slow::delete::<L>(block, second, third, form);
        }
        slow::free::<L::Served>(form, block, second);
    }
}

/// Exports C++'s operators, served by an [`Operators`](crate::tool::Operators).
#[macro_export]
macro_rules! export_cxx_operators {
    ($served:ty) => {
        struct CxxLibrary;

        impl $crate::tool::parts::cxx::Library for CxxLibrary {
            type Served = $served;

            fn linked() -> $crate::tool::parts::cxx::Linked {
                cxx_operators::linked()
            }
        }

        mod cxx_operators {
            use $crate::tool::parts::cxx::{self, Form, Linked};

            $crate::each_cxx_operator!($crate::export_each_operator);
        }
    };
}

#[doc(hidden)]
#[macro_export]
macro_rules! export_each_operator {
    (new { $($new:ident: $($of_new:ident)*;)* } delete { $($delete:ident: $($of_delete:ident)*;)* }) => {
        $(
            #[unsafe(no_mangle)]
            #[unsafe(link_section = "kerf_operators")]
            unsafe extern "C" fn $new(size: usize, second: usize) -> *mut u8 {
                // SAFETY: the name gives the form.
                unsafe { cxx::new::<super::CxxLibrary>(Form::NEW$(.with(Form::$of_new))*, size, second) }
            }
        )*
        $(
            #[unsafe(no_mangle)]
            #[unsafe(link_section = "kerf_operators")]
            unsafe extern "C" fn $delete(block: *mut u8, second: usize, third: usize) {
                let form = Form::DELETE$(.with(Form::$of_delete))*;
                // SAFETY: the name gives the form.
                unsafe { cxx::delete::<super::CxxLibrary>(form, block, second, third) }
            }
        )*

        pub fn linked() -> Linked {
            unsafe extern "C" {
                static __start_kerf_operators: u8;
                static __stop_kerf_operators: u8;
            }
            Linked {
                own: (&raw const __start_kerf_operators).addr()..(&raw const __stop_kerf_operators).addr(),
                addresses: [
                    $($crate::table_entry!(stringify!($new), "").addr(),)*
                    $($crate::table_entry!(stringify!($delete), "").addr(),)*
                ],
            }
        }
    };
}
