//! Counts of locks, system calls and shared writes for 64 threads. `--nocapture` prints them.
//!
//! The simulated kernel itself asserts that no memory system call is made under a lock.

use std::ops::Range;
use std::ptr;

use super::program::{Program, StalledLock, kernel};
use super::worker::{Worker, classify_allocation};
use crate::heap::{self, Heap};
use crate::policy::tuning::PURGE_STEP;
use crate::policy::{Site, get_epoch_ms};
use crate::size::{KIB, MIB};
use crate::sys::simulated::{CallKind, run_call};
use crate::sys::{self, clib};

const THREAD_COUNT: usize = 64;

fn get_address_range<T>(value: &T) -> Range<usize> {
    let start = ptr::from_ref(value).expose_provenance();
    start..start + size_of::<T>()
}

/// The bytes of `heap` from `start` on, without the arena that it embeds.
fn copy_shared_bytes(heap: &Heap, start: usize) -> Vec<u8> {
    let arena = get_address_range(&heap.arenas.first);
    let parts = [start..arena.start, arena.end..get_address_range(heap).end];
    // SAFETY: the bytes were mapped as zeros, and no call is under way.
    parts
        .map(|part| unsafe {
            std::slice::from_raw_parts(sys::at::<u8>(part.start).as_ptr(), part.len())
        })
        .concat()
}

/// Runs `body` as each thread in turn.
fn run_each(workers: &[Worker], mut body: impl FnMut(&Worker)) {
    for (index, worker) in workers.iter().enumerate() {
        kernel(|kernel| kernel.thread = index + 1);
        body(worker);
    }
}

/// Threads that have each collided once, and so moved to the arena of their CPU.
fn spawn_workers(program: &Program) -> Vec<Worker<'_>> {
    let workers = Vec::from_iter((0..THREAD_COUNT).map(|_| program.spawn()));
    run_each(&workers, |worker| {
        let _holder = StalledLock::new(&program.heap.arenas.first.state);
        worker.free(worker.malloc(9000).unwrap());
    });
    assert!(program.heap.arenas.iter().count() >= THREAD_COUNT);
    workers
}

/// Allocates and frees `block_count` blocks. The model would spend its time filling them.
fn run_batch(worker: &Worker, size: usize, block_count: usize) {
    let allocate = |_| {
        run_call(classify_allocation(size), || {
            heap::allocate(worker, size, Site::ANY)
        })
        .unwrap()
    };
    for block in Vec::from_iter((0..block_count).map(allocate)) {
        // SAFETY: the block was allocated just now.
        run_call(CallKind::Release, || unsafe {
            heap::free(worker, block.address())
        });
    }
}

#[test]
fn steady_state_below_the_mmap_threshold_shares_nothing() {
    const ROUND_COUNT: usize = 10;
    const MMAP_THRESHOLD: usize = 2 * MIB;
    let workloads = [
        (24, 100),
        (1000, 40),
        (3000, 20),
        (20_000, 8),
        (100_000, 8),
        (MIB, 2),
        (4 * MIB, 1),
    ];
    for (size, block_count) in workloads {
        Program::run(4096, |program| {
            let (heap, workers) = (program.heap, spawn_workers(program));
            workers[0].mallopt(clib::M_MMAP_THRESHOLD, MMAP_THRESHOLD);
            for _ in 0..200 {
                run_each(&workers, |worker| run_batch(worker, size, block_count));
            }
            kernel(|kernel| kernel.monitor.counts = Default::default());
            // The address map is too large to compare after each batch.
            let starts = [
                get_address_range(heap).start,
                get_address_range(&heap.arenas.pages.map).end,
            ];
            let [all_bytes, small_bytes] = starts.map(|start| copy_shared_bytes(heap, start));
            let mut is_written = false;
            for _ in 0..ROUND_COUNT {
                run_each(&workers, |worker| {
                    run_batch(worker, size, block_count);
                    is_written |= copy_shared_bytes(heap, starts[1]) != small_bytes;
                });
            }
            is_written |= copy_shared_bytes(heap, starts[0]) != all_bytes;

            let counts = kernel(|kernel| std::mem::take(&mut kernel.monitor.counts));
            let is_arena = |address| {
                heap.arenas
                    .iter()
                    .any(|arena| get_address_range(arena).contains(address))
            };
            let arena_locks: usize = counts
                .locks
                .iter()
                .filter(|lock| is_arena(lock.0))
                .map(|lock| lock.1)
                .sum();
            let global_locks = counts.locks.values().sum::<usize>() - arena_locks;
            let operation_count = 2 * ROUND_COUNT * THREAD_COUNT * block_count;
            let [arena, global, calls] = [arena_locks, global_locks, counts.memory_calls]
                .map(|count| count as f64 / operation_count as f64);
            println!(
                "{size:>8} bytes: {arena:.3} arena locks, {global:.3} process-wide locks, {calls:.3} system calls per operation"
            );
            assert_eq!(counts.futex_waits, 0);
            if size < MMAP_THRESHOLD {
                assert_eq!(
                    (global_locks, counts.memory_calls, is_written),
                    (0, 0, false)
                );
                // A free locks one arena. An allocation may also lock one that it borrows from.
                assert!(2 * arena_locks <= 3 * operation_count);
            } else {
                assert!((1..=2 * operation_count).contains(&global_locks));
                assert!((operation_count..2 * operation_count).contains(&counts.memory_calls));
            }
            run_each(&workers, |worker| worker.exit());
        });
    }
}

#[test]
fn housekeeping_never_sleeps_and_limits_its_work() {
    Program::run(4096, |program| {
        let (heap, workers) = (program.heap, spawn_workers(program));
        for _ in 0..40 {
            run_each(&workers, |worker| run_batch(worker, 100 * KIB, 8));
        }
        let idle_bytes = heap.get_stats(None).idle;
        assert!(idle_bytes > 4 * PURGE_STEP, "{idle_bytes} idle bytes");
        kernel(|kernel| kernel.monitor.counts = Default::default());
        let run_epochs = || {
            for _ in 0..8 {
                kernel(|kernel| kernel.now_ms += get_epoch_ms(heap.options()));
                run_each(&workers, |worker| {
                    worker.run_tick();
                    let counts = kernel(|kernel| std::mem::take(&mut kernel.monitor.counts));
                    assert_eq!(counts.futex_waits, 0);
                    assert!(counts.discarded_bytes <= 2 * PURGE_STEP, "{counts:?}");
                });
            }
        };
        let arena_holders = Vec::from_iter(
            heap.arenas
                .iter()
                .map(|arena| StalledLock::new(&arena.state)),
        );
        let registry_holder = StalledLock::new(&heap.threads.registry);
        let list_holder = StalledLock::new(&heap.arenas.list);
        run_epochs();
        drop((registry_holder, list_holder));
        run_epochs();
        drop(arena_holders);
        run_epochs();
        let stats = heap.get_stats(None);
        assert!(stats.live + stats.idle < idle_bytes / 8, "{stats:?}");
        run_each(&workers, |worker| worker.exit());
    });
}
