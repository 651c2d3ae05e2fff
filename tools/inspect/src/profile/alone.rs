//! Calls that go wrong in a process with a thread that it does not know of.
//!
//! The kernel lets only a lone thread enter a user or mount namespace, and a change of identity
//! would pass the watcher by and leave it privileged. So it leaves for the length of these calls.

use std::ffi::{c_char, c_int};

use libc::{gid_t, uid_t};

use super::watcher;
use crate::sys::interpose;

macro_rules! without_watcher {
    ($($name:ident($($argument:ident: $type:ty),*);)*) => {
        interpose! {
            original;
            $(fn $name($($argument: $type),*) -> c_int {
                watcher::away_during(|| original($($argument),*))
            })*
        }
    };
}

without_watcher! {
    unshare(flags: c_int);
    setns(namespace: c_int, kind: c_int);
    setuid(user: uid_t);
    seteuid(user: uid_t);
    setreuid(real: uid_t, effective: uid_t);
    setresuid(real: uid_t, effective: uid_t, saved: uid_t);
    setgid(group: gid_t);
    setegid(group: gid_t);
    setregid(real: gid_t, effective: gid_t);
    setresgid(real: gid_t, effective: gid_t, saved: gid_t);
    setgroups(count: usize, groups: *const gid_t);
    initgroups(user: *const c_char, group: gid_t);
}
