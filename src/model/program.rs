//! A program with a heap of its own, whose every call is checked against the model.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use super::blocks::Blocks;
use super::worker::Worker;
use crate::arena::State;
use crate::heap::Heap;
use crate::sys::simulated::{self, Kernel};
use crate::sys::{self, page_size, round_up};

pub fn kernel<T>(act: impl FnOnce(&mut Kernel) -> T) -> T {
    simulated::with(act).expect("a program runs on a simulated kernel")
}

/// A lock that is held by a preempted thread, until this is dropped.
pub struct StalledLock<T: 'static>(Option<sys::MutexGuard<'static, T>>);

fn run_as_stalled_thread<T>(body: impl FnOnce() -> T) -> T {
    let thread = kernel(|kernel| std::mem::replace(&mut kernel.thread, usize::MAX / 2));
    let result = body();
    kernel(|kernel| kernel.thread = thread);
    result
}

impl<T> StalledLock<T> {
    pub fn new(mutex: &'static sys::Mutex<T>) -> Self {
        Self(run_as_stalled_thread(|| Some(mutex.lock())))
    }
}

impl<T> Drop for StalledLock<T> {
    fn drop(&mut self) {
        if simulated::with(|_| ()).is_some() {
            run_as_stalled_thread(|| drop(self.0.take()));
        }
    }
}

pub struct Program {
    pub heap: &'static Heap,
    /// Never held across a call into the heap, where the model checker may switch threads.
    blocks: Mutex<Blocks>,
    /// The addresses of the records that living threads have.
    pub records: Mutex<Vec<usize>>,
    /// Pages that the program has mapped for itself.
    own_bytes: Mutex<usize>,
    /// Whether it is a forked child, whose parent's other threads may have had blocks in their caches.
    pub has_lost_caches: AtomicBool,
}

impl Program {
    /// Runs `body`, whose threads must all end. Then frees what is left, and checks for leaks.
    pub fn run(page_size: usize, body: impl FnOnce(&Self)) {
        simulated::boot(page_size, || {
            let len = round_up(size_of::<Heap>(), sys::page_size());
            let program = Self {
                // SAFETY: zeros are an empty heap, and nothing that has it outlives the kernel.
                heap: unsafe { sys::at(sys::map(len).unwrap()).as_ref() },
                blocks: Mutex::default(),
                records: Mutex::default(),
                own_bytes: Mutex::new(len),
                has_lost_caches: AtomicBool::new(false),
            };
            body(&program);
            program.finish();
        });
    }

    pub fn blocks(&self) -> MutexGuard<'_, Blocks> {
        self.blocks.lock().unwrap()
    }

    pub fn spawn(&self) -> Worker<'_> {
        Worker::new(self)
    }

    /// Maps a page, which gets in the heap's way and spoils the alignment of its next mapping.
    pub fn map_own_page(&self) {
        *self.own_bytes.lock().unwrap() += sys::map(page_size()).map_or(0, |_| page_size());
    }

    /// Checks the heap's invariants, and that a walk finds the model's blocks. No call is under way.
    pub fn audit(&self) {
        self.heap.audit();
        let mut walked = Vec::new();
        self.heap.freeze().walk(|entry| {
            walked.extend((entry.state == State::Used).then_some((entry.address, entry.size)))
        });
        let blocks = self.blocks();
        let modelled = blocks.iter().map(|block| (block.address, block.usable));
        assert!(modelled.eq(walked), "a walk differs from the model");
    }

    fn finish(self) {
        kernel(|kernel| (kernel.refusals, kernel.space.purges) = (0, true));
        self.audit();
        let left: Vec<_> = self.blocks().iter().collect();
        let last = self.spawn();
        left.into_iter().for_each(|block| last.free(block));
        last.exit();
        last.trim(0);
        self.audit();

        let stats = self.heap.get_stats(None);
        if !self.has_lost_caches.load(Relaxed) {
            assert_eq!((stats.live, self.heap.get_totals(None).dirty), (0, 0));
        }
        let known = stats.mapped + *self.own_bytes.lock().unwrap();
        let (mapped, refused) = kernel(|kernel| (kernel.space.mapped_bytes(), kernel.refused));
        // What the kernel has refused to unmap may be lost.
        assert!(
            mapped == known || mapped > known && refused > 0,
            "{mapped} bytes are mapped, expected {known}"
        );
    }
}
