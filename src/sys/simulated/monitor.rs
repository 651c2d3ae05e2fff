//! Asserts the heap's invariants at each lock operation and system call, and counts both.
//!
//! 1. No page of a block in use is probed or discarded. `Space::protect` catches direct accesses.
//! 2. Pages that have belonged to a block are discarded only through the C library, and never by a
//!    small allocation unless the kernel has refused a call.
//! 3. No memory system call is made under a heap lock. A freeze does not count as one.

use std::collections::BTreeMap;
use std::ops::Range;

use rangemap::RangeSet;

/// The kind of heap call that a thread is in.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CallKind {
    SmallAllocation,
    /// `free` or `realloc`.
    Release,
    #[default]
    Other,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Direct,
    CLibrary,
}

#[derive(Default)]
struct ThreadState {
    held_lock_count: usize,
    call_kind: CallKind,
}

#[derive(Debug, Default)]
pub struct Counts {
    /// Acquisitions, by the lock's address.
    pub locks: BTreeMap<usize, usize>,
    pub memory_calls: usize,
    pub futex_waits: usize,
    pub discarded_bytes: usize,
}

#[derive(Default)]
pub struct Monitor {
    pub counts: Counts,
    threads: BTreeMap<usize, ThreadState>,
    /// The usable bytes of the blocks in use. A block leaves before its own `free` or `realloc`.
    live_bytes: RangeSet<usize>,
    /// Bytes that have belonged to a block since they were mapped.
    exposed_bytes: RangeSet<usize>,
}

impl Monitor {
    fn get_thread(&mut self, thread: usize) -> &mut ThreadState {
        self.threads.entry(thread).or_default()
    }

    pub fn add_block(&mut self, bytes: Range<usize>) {
        self.live_bytes.insert(bytes.clone());
        self.exposed_bytes.insert(bytes);
    }

    pub fn remove_block(&mut self, bytes: Range<usize>) {
        self.live_bytes.remove(bytes);
    }

    pub(super) fn set_call_kind(&mut self, thread: usize, call_kind: CallKind) {
        self.get_thread(thread).call_kind = call_kind;
    }

    pub(super) fn record_lock(&mut self, thread: usize, address: usize) {
        self.get_thread(thread).held_lock_count += 1;
        *self.counts.locks.entry(address).or_default() += 1;
    }

    pub(super) fn record_unlock(&mut self, thread: usize) {
        let state = self.get_thread(thread);
        state.held_lock_count = state.held_lock_count.strict_sub(1);
    }

    /// A small allocation may discard pages from now on, to recover.
    pub(super) fn record_refusal(&mut self, thread: usize) {
        let state = self.get_thread(thread);
        if state.call_kind == CallKind::SmallAllocation {
            state.call_kind = CallKind::Other;
        }
    }

    pub(super) fn record_unmap(&mut self, range: Range<usize>) {
        self.exposed_bytes.remove(range);
    }

    pub(super) fn check_memory_call(&mut self, thread: usize, route: Route) {
        self.counts.memory_calls += 1;
        let state = self.get_thread(thread);
        assert!(
            state.held_lock_count == 0,
            "memory system call under a heap lock"
        );
        assert!(
            route == Route::Direct || state.call_kind != CallKind::SmallAllocation,
            "small allocation calls the C library"
        );
    }

    pub(super) fn check_discard(&mut self, range: &Range<usize>, route: Route) {
        self.counts.discarded_bytes += range.len();
        assert!(
            !self.live_bytes.overlaps(range),
            "discard of a block in use: {range:x?}"
        );
        assert!(
            route == Route::CLibrary || !self.exposed_bytes.overlaps(range),
            "discard bypasses the C library: {range:x?}"
        );
    }

    pub(super) fn check_probe(&mut self, thread: usize, address: usize) {
        self.check_memory_call(thread, Route::Direct);
        assert!(
            !self.live_bytes.contains(&address),
            "probe of a block in use: {address:#x}"
        );
        let call_kind = self.get_thread(thread).call_kind;
        assert_eq!(call_kind, CallKind::Release, "probe of {address:#x}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::simulated::{boot, run_call, with};
    use crate::sys::{self, Mutex, discard, page_size};

    /// Runs `body` with the pages of a block in use.
    fn run_with_block(body: impl FnOnce(Range<usize>)) {
        boot(4096, || {
            let start = sys::map(page_size()).unwrap();
            with(|kernel| {
                kernel
                    .monitor
                    .add_block(start..start + kernel.space.page_size)
            });
            body(start..start + page_size());
        });
    }

    #[test]
    #[should_panic(expected = "memory system call under a heap lock")]
    fn detects_a_system_call_under_a_lock() {
        run_with_block(|_| {
            let mutex = Mutex::new(());
            let _guard = mutex.lock();
            sys::map(page_size());
        });
    }

    #[test]
    #[should_panic(expected = "discard bypasses the C library")]
    fn detects_a_direct_discard() {
        run_with_block(|pages| {
            with(|kernel| kernel.monitor.remove_block(pages.clone()));
            // SAFETY: nothing else uses the pages.
            unsafe { sys::unmap(pages.start, pages.len()) };
        });
    }

    #[test]
    #[should_panic(expected = "small allocation calls the C library")]
    fn detects_a_discard_in_a_small_allocation() {
        run_with_block(|pages| {
            // SAFETY: nothing else uses the pages.
            run_call(CallKind::SmallAllocation, || unsafe {
                discard::unmap(pages)
            });
        });
    }

    #[test]
    #[should_panic(expected = "probe of a block in use")]
    fn detects_a_probe_of_another_block() {
        run_with_block(|pages| _ = run_call(CallKind::Release, || sys::is_readable(pages.start)));
    }
}
