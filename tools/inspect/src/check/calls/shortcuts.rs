//! Ways round the checks of the commonest calls, for arguments that are plainly good.
//!
//! Each is a test and a jump, with no frame: NumPy and CMake make tens of millions of such calls.

use std::ffi::c_int;
use std::sync::atomic::Ordering::Relaxed;

use super::call::Bytes;
use super::{copies, searches};
use crate::check::{annotations, shade, variables};
use crate::sys;

#[inline(always)]
fn is_allowed(start: Bytes, len: usize) -> bool {
    shade::is_plainly_allowed(start.addr(), len)
}

#[inline(always)]
fn are_allowed(one: Bytes, other: Bytes, len: usize) -> bool {
    is_allowed(one, len) && is_allowed(other, len)
}

#[inline(always)]
fn can_copy(to: Bytes, from: Bytes, len: usize) -> bool {
    are_allowed(to, from, len) && to.addr().abs_diff(from.addr()) >= len
}

#[inline(always)]
fn can_compare(left: Bytes, right: Bytes, len: usize) -> bool {
    are_allowed(left, right, len) && !searches::is_slow_to_compare(left, right, len)
}

macro_rules! shortcuts {
    ($($module:ident::$name:ident($($argument:ident: $type:ty),*) -> $result:ty: $is_good:expr;)*) => {
        /// Sends each function's callers its shortcut's way.
        pub fn open() {$(
            unsafe extern "C" fn $name($($argument: $type),*) -> $result {
                type Function = unsafe extern "C" fn($($type),*) -> $result;
                // SAFETY: the original was found before the route was changed, and it and the body
                // both have this type and this contract.
                unsafe {
                    if $is_good {
                        let original = $module::$name::FOUND.as_known();
                        return std::mem::transmute::<usize, Function>(original)($($argument),*);
                    }
                    $module::$name::body($($argument),*)
                }
            }
            $module::$name::address();
            $module::$name::ROUTE.store($name as *mut (), Relaxed);
        )*}
    };
}

shortcuts! {
    copies::memcpy(to: Bytes, from: Bytes, len: usize) -> Bytes: can_copy(to, from, len);
    copies::memmove(to: Bytes, from: Bytes, len: usize) -> Bytes: are_allowed(to, from, len);
    copies::memset(to: Bytes, byte: c_int, len: usize) -> Bytes: is_allowed(to, len);
    searches::memcmp(left: Bytes, right: Bytes, len: usize) -> c_int: can_compare(left, right, len);
    searches::bcmp(left: Bytes, right: Bytes, len: usize) -> c_int: can_compare(left, right, len);
}

/// The routes for when variables are checked too. The compiler and std call these functions from
/// anywhere in this library, even under a lock that the check needs. So each route is told its return
/// address, as a fourth argument, and passes such calls straight on.
macro_rules! routes_by_caller {
    ($($module:ident::$name:ident: |$first:pat_param, $second:pat_param, $len:pat_param| $is_good:expr;)*) => {
        pub fn route_by_caller() {$({
            type Function = unsafe extern "C" fn(Bytes, Bytes, usize) -> usize;
            unsafe extern "C" fn dispatch(
                first: Bytes, second: Bytes, len: usize, caller: usize,
            ) -> usize {
                let ($first, $second, $len) = (first, second, len);
                let target = match sys::own_code().contains(&caller) || $is_good {
                    true => $module::$name::FOUND.as_known(),
                    false => $module::$name::body as *const () as usize,
                };
                // SAFETY: both take at most three arguments, each in an integer register.
                unsafe { std::mem::transmute::<usize, Function>(target)(first, second, len) }
            }
            #[unsafe(naked)]
            unsafe extern "C" fn enter() {
                #[cfg(target_arch = "x86_64")]
                std::arch::naked_asm!(
                    ".cfi_startproc", "mov rcx, [rsp]", "jmp {}", ".cfi_endproc", sym dispatch,
                );
                #[cfg(target_arch = "aarch64")]
                std::arch::naked_asm!(
                    ".cfi_startproc", "mov x3, x30", "b {}", ".cfi_endproc", sym dispatch,
                );
            }
            $module::$name::address();
            $module::$name::ROUTE.store(enter as *mut (), Relaxed);
        })*}
    };
}

#[inline(always)]
fn is_heap_only(pointers: &[Bytes]) -> bool {
    !annotations::is_active()
        && !pointers
            .iter()
            .any(|pointer| variables::may_contain(pointer.addr()))
}

routes_by_caller! {
    copies::memcpy: |to, from, len| can_copy(to, from, len) && is_heap_only(&[to, from]);
    copies::memmove: |to, from, len| are_allowed(to, from, len) && is_heap_only(&[to, from]);
    copies::memset: |to, _, len| is_allowed(to, len) && is_heap_only(&[to]);
    searches::memcmp: |left, right, len| can_compare(left, right, len) && is_heap_only(&[left, right]);
    searches::bcmp: |left, right, len| can_compare(left, right, len) && is_heap_only(&[left, right]);
    searches::strlen: |_, _, _| false;
    searches::memchr: |_, _, _| false;
    searches::memrchr: |_, _, _| false;
}
