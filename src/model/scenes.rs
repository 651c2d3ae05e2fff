//! Short programs that set up what a random script seldom reaches.

use super::program::{Program, StalledLock, kernel};
use super::worker::Worker;
use crate::heap::Caller;
use crate::policy::{Counter, get_epoch_ms};

const MIB: usize = 1 << 20;
const HUGE: usize = 40 * MIB;

fn has_cache(worker: &Worker) -> bool {
    worker.thread().with_cache(|cache| !cache.is_disabled())
}

#[test]
fn a_mapped_block_leaves_no_page_state_behind() {
    let resizings = [
        (HUGE, HUGE),
        (HUGE + MIB, HUGE),
        (2 * HUGE, HUGE),
        (HUGE, HUGE + MIB),
        (2 * MIB - 24, HUGE),
    ];
    for (size, new_size) in resizings {
        for whole in [false, true] {
            Program::run(4096, |program| {
                let worker = program.spawn();
                (0..2).for_each(|_| worker.free(worker.malloc(HUGE).unwrap()));
                let block = worker.malloc(size).unwrap();
                worker.change_pages(block, whole);
                worker.free(worker.realloc(block, new_size));
                assert!(
                    kernel(|kernel| kernel.space.changed.is_empty()),
                    "{size} to {new_size}"
                );
                worker.exit();
            });
        }
    }
}

#[test]
fn a_kernel_that_ignores_purges_still_gives_zeros_and_gets_memory_back() {
    Program::run(4096, |program| {
        kernel(|kernel| kernel.space.purges = false);
        let worker = program.spawn();
        let mut blocks = [(); 200].map(|()| worker.calloc(40_000).unwrap());
        blocks.iter().step_by(2).for_each(|&it| worker.free(it));
        worker.trim(0);
        for block in blocks.iter_mut().step_by(2) {
            *block = worker.calloc(40_000).unwrap();
        }
        blocks.into_iter().for_each(|block| worker.free(block));
        worker.trim(0);
        assert!(kernel(|kernel| kernel.space.resident_bytes()) < MIB);
        worker.exit();
    });
}

#[test]
fn no_thread_of_a_forked_child_fills_its_parents_holes() {
    Program::run(4096, |program| {
        let (main, ended) = (program.spawn(), program.spawn());
        let blocks = [(); 2000].map(|()| main.malloc(2000).unwrap());
        ended.free(ended.malloc(1).unwrap());
        ended.exit();
        let holes: Vec<_> = blocks.into_iter().step_by(10).collect();
        holes.iter().for_each(|&block| main.free(block));
        main.begin_fork();
        main.become_child();
        main.end_fork();

        let threads = [main, program.spawn(), program.spawn()];
        for thread in &threads {
            for _ in 0..100 {
                let address = thread.malloc(2000).unwrap().address;
                assert!(holes.iter().all(|hole| hole.address != address));
            }
        }
        assert_eq!(program.heap.get_count(Counter::ArenasInherited), 1);
        threads.iter().for_each(Worker::exit);
    });
}

#[test]
fn no_allocation_sleeps_behind_threads_that_have_stalled_in_arenas() {
    Program::run(4096, |program| {
        let worker = program.spawn();
        worker.malloc(1);
        let stalled = [(); 6].map(|()| {
            let holder = StalledLock::new(&worker.get_arena().state);
            // A sleep would let it go.
            kernel(|kernel| kernel.held_lock = Some(Box::new(holder)));
            worker.malloc(9000);
            kernel(|kernel| kernel.held_lock.take()).expect("the thread slept")
        });
        assert_eq!(
            program.heap.get_count(Counter::ArenasCreated),
            stalled.len()
        );
        assert_eq!(kernel(|kernel| kernel.monitor.counts.futex_waits), 0);
        drop(stalled);
        worker.exit();
    });
}

#[test]
fn a_revoked_cache_still_counts_as_free() {
    Program::run(4096, |program| {
        let worker = program.spawn();
        (0..100).for_each(|_| worker.free(worker.malloc(100).unwrap()));
        for pause in [0, 300] {
            kernel(|kernel| kernel.now_ms += pause);
            worker.run_tick();
            assert_eq!(program.heap.get_stats(Some(worker.thread())).live, 0);
        }
        worker.exit();
    });
}

#[test]
fn a_revoked_cache_comes_back_while_the_registry_is_held() {
    Program::run(4096, |program| {
        let [worker, sweeper] = [(); 2].map(|()| program.spawn());
        (0..100).for_each(|_| worker.free(worker.malloc(100).unwrap()));
        for pause in [0, 300] {
            kernel(|kernel| kernel.now_ms += pause);
            sweeper.run_tick();
        }
        assert!(!has_cache(&worker));
        let stalled = StalledLock::new(&program.heap.threads.registry);
        worker.malloc(100);
        drop(stalled);
        assert!(has_cache(&worker));
        [worker, sweeper].iter().for_each(Worker::exit);
    });
}

#[test]
fn the_cache_of_a_thread_that_forks_and_then_sleeps_is_taken() {
    Program::run(4096, |program| {
        let forker = program.spawn();
        (0..100).for_each(|_| forker.free(forker.malloc(100).unwrap()));
        forker.begin_fork();
        forker.become_child();
        forker.end_fork();
        let other = program.spawn();
        other.trim(0);
        assert_eq!(program.heap.get_count(Counter::CachesReclaimed), 1);
        [forker, other].iter().for_each(Worker::exit);
    });
}

#[test]
fn blocks_allocated_during_a_fork_are_mapped_and_outlive_it() {
    Program::run(4096, |program| {
        let [forker, other] = [(); 2].map(|()| program.spawn());
        forker.begin_fork();
        kernel(|kernel| kernel.thread += 1);
        let [freed, grown] = [100, 9000].map(|size| other.malloc(size).unwrap());
        kernel(|kernel| kernel.thread -= 1);
        forker.end_fork();
        assert_eq!(program.heap.get_count(Counter::ForkFallbacks), 2);
        assert_eq!(program.heap.arenas.mapped.count.get(), 2);
        program.audit();
        other.free(freed);
        other.free(other.realloc(grown, 2 * MIB));
        assert_eq!(program.heap.arenas.mapped.count.get(), 0);
        other.exit();
    });
}

#[test]
fn only_a_large_heap_gets_huge_pages() {
    for (mebibytes, expected) in [(1, false), (12, true)] {
        Program::run(4096, |program| {
            let worker = program.spawn();
            (0..mebibytes * MIB / 3000).for_each(|_| _ = worker.malloc(3000).unwrap());
            let is_advised = program.heap.get_count(Counter::HugePageBytes) != 0;
            assert_eq!(
                is_advised,
                expected && crate::sys::page_size() == 4096,
                "{mebibytes} MiB"
            );
            worker.exit();
        });
    }
}

#[test]
fn arenas_stay_bounded_over_generations_of_forks_and_collisions() {
    Program::run(4096, |program| {
        let worker = program.spawn();
        (0..1500).for_each(|_| _ = worker.malloc(2000).unwrap());
        for generation in 0..300 {
            worker.begin_fork();
            worker.become_child();
            worker.end_fork();
            for _ in 0..4 {
                worker.free(worker.malloc(100_000).unwrap());
                worker.trim(0);
                let _holder = StalledLock::new(&worker.get_arena().state);
                worker.free(worker.malloc(100_000).unwrap());
            }
            // The inherited one, and two that the thread alternates between.
            let arena_count = program.heap.arenas.iter().count();
            assert_eq!(arena_count, 3, "generation {generation}");
        }
        worker.exit();
    });
}

#[test]
fn a_clock_that_goes_back_starts_no_epoch() {
    Program::run(4096, |program| {
        let worker = program.spawn();
        worker.malloc(100);
        let epoch_ms = get_epoch_ms(program.heap.options()) as i64;
        let advance_clock = |delta_ms| {
            kernel(|kernel| kernel.now_ms = kernel.now_ms.strict_add_signed(delta_ms));
            worker.run_tick();
            worker.get_arena().state.lock().segments.epoch.0
        };
        let epoch = advance_clock(1000 * epoch_ms);
        for delta_ms in [-100 * epoch_ms, -epoch_ms, -1, 1, epoch_ms - 1] {
            assert_eq!(advance_clock(delta_ms), epoch, "after {delta_ms} ms");
        }
        assert_eq!(advance_clock(1), epoch + 1);
        worker.exit();
    });
}

#[test]
fn purged_gaps_still_count_as_purged_when_they_merge() {
    Program::run(4096, |program| {
        let worker = program.spawn();
        // Otherwise the frees would be purged too.
        worker.mallopt(crate::sys::clib::M_TRIM_THRESHOLD, usize::MAX);
        let blocks = [(); 300].map(|()| worker.malloc(100_000).unwrap());
        let free_each_third =
            |first| (blocks[first..].iter().step_by(3)).for_each(|&it| worker.free(it));
        let idle = || program.heap.get_stats(None).idle;
        free_each_third(0);
        worker.trim(0);
        let before = idle();
        free_each_third(1);
        let added = idle() - before;
        assert!((9_000_000..11_000_000).contains(&added), "{added}");
        worker.exit();
    });
}
