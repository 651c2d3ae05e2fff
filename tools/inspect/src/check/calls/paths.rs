//! The functions that pass a file's name to the kernel.

#![expect(
    invalid_runtime_symbol_definitions,
    reason = "`open` is variadic, which changes nothing for an integer argument"
)]

use std::ffi::{c_int, c_uint, c_void};

use libc::stat as Status;

use super::call::{Bytes, Call, Text};

type Any = *mut c_void;

/// Each row is one or more functions of one type, the arguments that are paths, and any buffer that
/// they fill.
macro_rules! with_paths {
    ($([$($name:ident)+] $arguments:tt -> $result:ty: $checks:tt;)*) => {
        with_paths!(@all $($($name $arguments $result, $checks)+)*);
    };
    (@all $($name:ident ($($argument:ident: $type:ty),*) $result:ty, [$($path:ident),+ $(; $buffer:tt)?])*) => {
        crate::sys::interpose! {
            original;
            $(
                fn $name($($argument: $type),*) -> $result {
                    let call = Call(stringify!($name));
                    $(call.reads_path($path);)+
                    $(call.writes $buffer;)?
                    original($($argument),*)
                }
            )*
        }
    };
}

with_paths! {
    [open open64] (path: Text, flags: c_int, mode: c_uint) -> c_int: [path];
    [openat openat64] (folder: c_int, path: Text, flags: c_int, mode: c_uint) -> c_int: [path];
    [__open_2 __open64_2 access] (path: Text, flags: c_int) -> c_int: [path];
    [__openat_2 __openat64_2 unlinkat] (folder: c_int, path: Text, flags: c_int) -> c_int: [path];
    [creat creat64 mkdir mkfifo chmod] (path: Text, mode: c_uint) -> c_int: [path];
    [mkdirat] (folder: c_int, path: Text, mode: c_uint) -> c_int: [path];
    [faccessat] (folder: c_int, path: Text, mode: c_int, flags: c_int) -> c_int: [path];
    [unlink remove rmdir chdir] (path: Text) -> c_int: [path];
    [chown lchown] (path: Text, user: c_uint, group: c_uint) -> c_int: [path];
    [truncate truncate64] (path: Text, len: i64) -> c_int: [path];
    [rename link symlink] (old: Text, new: Text) -> c_int: [old, new];
    [renameat] (from: c_int, old: Text, to: c_int, new: Text) -> c_int: [old, new];
    [fopen fopen64] (path: Text, mode: Text) -> Any: [path, mode];
    [freopen freopen64] (path: Text, mode: Text, stream: Any) -> Any: [path, mode];
    [opendir] (path: Text) -> Any: [path];
    [readlink] (path: Text, to: Bytes, len: usize) -> isize: [path; (to, len)];
    [readlinkat] (folder: c_int, path: Text, to: Bytes, len: usize) -> isize: [path; (to, len)];
}

/// glibc has these only from 2.33, so they are not looked for until they are called.
mod recent {
    use super::{Call, Status, Text, c_int};

    with_paths! {
        [stat stat64 lstat lstat64] (path: Text, to: *mut Status) -> c_int: [path; (to, 1)];
        [fstatat fstatat64] (folder: c_int, path: Text, to: *mut Status, flags: c_int) -> c_int:
            [path; (to, 1)];
    }
}
