//! What the operators do when the cache is empty, when they stand aside, and when memory runs out.

use std::mem::transmute;
use std::ptr::NonNull;

use super::{Form, Library, Operators, landing, routes, runtime};
use crate::api::Site;
use crate::exports::replaced;
use crate::size::WORD;
use crate::sys;

/// As `landing::drive` lays it out.
#[repr(C)]
pub struct Request {
    arguments: [usize; 3],
    form: Form,
}

#[repr(C)]
pub struct Step {
    function: usize,
    /// A handler is called, and another step follows. Any other function is the last.
    is_handler: bool,
}

/// # Safety
/// The arguments are those of `form`.
#[inline(never)]
pub unsafe extern "C" fn new<L: Library>(
    size: usize,
    second: usize,
    form: Form,
    site: Site,
) -> *mut u8 {
    static EMPTY: u8 = 0;
    if routes::are_direct()
        && let Some(block) = allocate::<L::Served>(form, size, second, site)
    {
        return block.as_ptr();
    }
    // A form's last argument may be a `const std::nothrow_t&`, which has nothing in it.
    let nothrow = (&raw const EMPTY).expose_provenance();
    let second = if form.has(Form::ALIGNED) {
        second
    } else {
        nothrow
    };
    // SAFETY: by the caller's contract. This is a jump too.
    unsafe { landing::drive::<L>(size, second, nothrow, form) }
}

#[inline(always)]
fn allocate<A: Operators>(
    form: Form,
    size: usize,
    second: usize,
    site: Site,
) -> Option<NonNull<u8>> {
    let align = form.has(Form::ALIGNED).then_some(second);
    if align.is_some_and(|align| !align.is_power_of_two()) {
        return None;
    }
    A::new_object(form.has(Form::ARRAY), size, align, site)
}

/// # Safety
/// The arguments are those of `form`.
#[inline(always)]
pub unsafe fn free<A: Operators>(form: Form, block: *mut u8, second: usize) {
    // SAFETY: by the caller's contract.
    unsafe {
        A::delete_object(
            form.has(Form::ARRAY),
            form.has(Form::ALIGNED),
            block,
            form.has(Form::SIZED).then_some(second),
        )
    }
}

pub extern "C" fn next_step<L: Library>(request: &mut Request) -> Step {
    let last = |function| Step {
        function,
        is_handler: false,
    };
    let [size, second, _] = request.arguments;
    let stands_aside = routes::are_replaced::<L>();
    loop {
        if let Some(replacement) = routes::replacement(request.form) {
            return last(replacement);
        }
        let Some(plainer) = request.form.plainer() else {
            break;
        };
        if request.form.has(Form::NOTHROW) {
            request.form = plainer.with(Form::MAY_BE_NULL);
            return last((landing::drive_and_catch::<L> as *const ()).expose_provenance());
        }
        if !stands_aside {
            break;
        }
        request.form = plainer;
    }
    let block = if stands_aside {
        from_malloc::<L::Served>(request.form, size, second)
    } else {
        allocate::<L::Served>(request.form, size, second, Site::ANY)
    };
    if block.is_none() {
        if let Some(function) = runtime::new_handler() {
            return Step {
                function,
                is_handler: true,
            };
        }
        if !request.form.has(Form::MAY_BE_NULL) {
            let Some((throw, arguments)) = runtime::bad_alloc() else {
                sys::fatal(format_args!(
                    "new: no memory for {size} bytes, and no std::bad_alloc to throw"
                ));
            };
            request.arguments = arguments;
            return last(throw);
        }
    }
    extern "C" fn give(block: usize) -> usize {
        block
    }
    request.arguments[0] = block.map_or(0, |block| block.as_ptr().expose_provenance());
    last((give as *const ()).expose_provenance())
}

/// Asks for what the C++ library would: never nothing, and a multiple of any alignment.
fn from_malloc<A: Operators>(form: Form, size: usize, align: usize) -> Option<NonNull<u8>> {
    let size = size.max(1);
    if !form.has(Form::ALIGNED) {
        return replaced::malloc::<A>(size);
    }
    let align = align.is_power_of_two().then_some(align.max(WORD))?;
    replaced::aligned_alloc::<A>(align, size.checked_next_multiple_of(align)?)
}

/// # Safety
/// The arguments are those of `form`.
#[inline(never)]
pub unsafe extern "C" fn delete<L: Library>(
    block: *mut u8,
    mut second: usize,
    third: usize,
    mut form: Form,
) {
    type Delete = unsafe extern "C" fn(*mut u8, usize, usize);
    // SAFETY: the caller's contract is passed on. A function ignores the arguments that it lacks.
    unsafe {
        if !routes::are_replaced::<L>() {
            return free::<L::Served>(form, block, second);
        }
        loop {
            if let Some(replacement) = routes::replacement(form) {
                return transmute::<usize, Delete>(replacement)(block, second, third);
            }
            let Some(plainer) = form.plainer() else {
                return replaced::free::<L::Served>(block, None);
            };
            if form.has(Form::SIZED) {
                second = third;
            }
            form = plainer;
        }
    }
}
