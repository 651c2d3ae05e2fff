//! The words that a program has given to `epoll`, which are often its only pointers to connections.
//!
//! The kernel is asked for them, as it alone knows which registrations a `close` has ended.

use std::io;

use crate::sys::proc;

pub fn registered_words() -> io::Result<Vec<usize>> {
    let mut words = Vec::new();
    for descriptor in proc::numbers_in("/proc/thread-self/fd")? {
        let target = rustix::fs::readlink(format!("/proc/thread-self/fd/{descriptor}"), Vec::new());
        if target.is_ok_and(|target| target.as_bytes() == b"anon_inode:[eventpoll]") {
            let registrations = proc::text(&format!("/proc/thread-self/fdinfo/{descriptor}"))?;
            let data = registrations.split("data:").skip(1);
            let digits = data.filter_map(|rest| rest.split_whitespace().next());
            words.extend(digits.filter_map(|digits| usize::from_str_radix(digits, 16).ok()));
        }
    }
    Ok(words)
}
