//! The paths where threads meet, under thousands of schedules.

use std::cell::Cell;
use std::sync::Mutex as Shared;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use shuttle::scheduler::{PctScheduler, RandomScheduler};
use shuttle::{Config, Runner};

use super::blocks::Filled;
use super::program::{Program, kernel};
use super::worker::Worker;
use crate::arena::State;
use crate::policy::Counter;
use crate::policy::tuning::IDLE_CLASS_SLAB_COUNT;
use crate::size::{SLICE, SizeClass};
use crate::sys::simulated::threads::{interleave, switch};
use crate::sys::{Freeze, Mutex};

const MIB: usize = 1 << 20;
/// About the largest that slabs serve, so that a few calls fill one, empty it and overflow a cache.
const SLOT: usize = SizeClass::MAX_SLAB_CHUNK - 100;
const SLOTS_PER_SLAB: usize = SLICE / SLOT;
const CHUNK: usize = 70_000;

/// Tries schedules that switch at random, and ones that switch at only a few points and so reach
/// long delays. `MODEL_SCHEDULES` multiplies how many.
fn explore(schedules: usize, model: impl Fn() + Copy + Send + Sync + 'static) {
    assert!(
        SizeClass::from_chunk_size(crate::size::chunk_size(SLOT)).is_some_and(SizeClass::is_slab)
    );
    let factor = std::env::var("MODEL_SCHEDULES").map_or(1, |text| text.parse().unwrap());
    let mut config = Config::new();
    config.stack_size = MIB;
    let count = schedules * factor / 2;
    Runner::new(RandomScheduler::new_from_seed(1, count), config.clone()).run(model);
    Runner::new(PctScheduler::new_from_seed(1, 3, count), config).run(model);
}

/// Explores a program, and makes sure that `counter` is incremented in enough schedules.
fn explore_counter(counter: Counter, schedules: usize, model: fn(&Program)) {
    thread_local!(static FOLLOWED: Cell<usize> = const { Cell::new(0) });
    explore(schedules, move || {
        Program::run(4096, |program| {
            model(program);
            FOLLOWED.set(FOLLOWED.get() + usize::from(program.heap.get_count(counter) != 0));
        })
    });
    assert!(FOLLOWED.take() >= schedules / 10, "{counter:?} is too rare");
}

/// Runs each body in a thread of the program, from its start to its exit.
fn race<const N: usize>(program: &Program, bodies: [&(dyn Fn(&Worker) + Sync); N]) {
    let threads = bodies.map(|body| move || alone(program, body));
    interleave(&threads.each_ref().map(|thread| thread as _));
}

fn alone<T>(program: &Program, body: impl FnOnce(&Worker) -> T) -> T {
    let worker = program.spawn();
    let result = body(&worker);
    worker.exit();
    result
}

fn allocate(worker: &Worker, count: usize, size: usize) -> Vec<Filled> {
    (0..count).filter_map(|_| worker.malloc(size)).collect()
}

fn free<'a>(worker: &Worker, blocks: impl IntoIterator<Item = &'a Filled>) {
    blocks.into_iter().for_each(|&block| worker.free(block));
}

fn churn(worker: &Worker, count: usize, size: usize) {
    free(worker, &allocate(worker, count, size));
}

#[test]
fn a_lock_admits_one_thread_and_wakes_every_waiter() {
    explore(20_000, || {
        let (lock, occupied) = (Mutex::new(()), AtomicBool::new(false));
        let occupy = || {
            assert!(!occupied.swap(true, Relaxed));
            switch();
            occupied.store(false, Relaxed);
        };
        let enter = || {
            let _guard = lock.lock();
            occupy();
        };
        let freeze = || {
            lock.freeze();
            enter();
            occupy();
            lock.thaw();
        };
        interleave(&[&enter, &enter, &enter, &freeze]);
        assert!(!lock.is_locked());
    });
}

#[test]
fn threads_free_each_others_blocks() {
    explore(400, || {
        Program::run(4096, |program| {
            let mailbox = Shared::new(Vec::new());
            let trade = |worker: &Worker| {
                for size in [SLOT, CHUNK, SLOT] {
                    let mine = allocate(worker, SLICE / size + 1, size);
                    let theirs = std::mem::replace(&mut *mailbox.lock().unwrap(), mine);
                    free(worker, &theirs);
                }
            };
            race(program, [&trade, &trade, &trade]);
        })
    });
}

#[test]
fn slabs_and_chunks_are_reused_while_their_blocks_are_freed() {
    explore(1500, || {
        Program::run(4096, |program| {
            let (owner, others) = (program.spawn(), [(); 3].map(|()| program.spawn()));
            let slots = allocate(&owner, 4 * SLOTS_PER_SLAB, SLOT);
            let chunks = allocate(&owner, 3, CHUNK);
            // The racing threads take the newest vacant records, which leaves the owner's vacant.
            others.iter().for_each(|other| churn(other, 1, 1));
            free(&owner, slots.chunks(3).flat_map(|three| &three[1..]));
            owner.free(chunks[0]);
            owner.trim(0);
            owner.exit();
            others.iter().for_each(Worker::exit);

            let finish = |worker: &Worker| {
                for &block in slots[..2 * SLOTS_PER_SLAB]
                    .iter()
                    .step_by(3)
                    .chain(&chunks[1..])
                {
                    worker.free(worker.relocate(block));
                }
                worker.trim(MIB);
            };
            let adopt = |worker: &Worker| {
                let taken = [allocate(worker, 3, SLOT), allocate(worker, 1, CHUNK)];
                free(worker, taken.iter().flatten());
            };
            race(program, [&finish, &adopt, &adopt]);
        })
    });
}

#[test]
fn records_are_reused_while_threads_exit_die_and_are_swept() {
    explore(400, || {
        Program::run(4096, |program| {
            let generations = |_: &Worker| {
                for end in [Worker::die, Worker::exit] {
                    let worker = program.spawn();
                    churn(&worker, 4, SLOT);
                    end(&worker);
                }
            };
            let after_exit = |worker: &Worker| {
                let blocks = allocate(worker, 3, SLOT);
                worker.exit();
                free(worker, &blocks);
                churn(worker, 2, SLOT);
            };
            let sweep = |worker: &Worker| {
                for _ in 0..3 {
                    kernel(|kernel| kernel.now_ms += 400);
                    churn(worker, 1, 40 * SLICE);
                }
            };
            race(program, [&generations, &generations, &after_exit, &sweep]);
        })
    });
}

fn race_for_segments(program: &Program) {
    let grow = |worker: &Worker| {
        let mut block = worker.malloc(3 * SLICE);
        for size in [MIB + SLICE, 5 * SLICE] {
            block = block.map(|block| worker.realloc(block, size));
        }
        free(worker, &block);
    };
    let map_and_unmap = |worker: &Worker| {
        for size in [9 * MIB, 4 * SLICE] {
            free(worker, &worker.calloc(size));
        }
    };
    let trim = |worker: &Worker| {
        churn(worker, 2, CHUNK);
        worker.trim(0);
        free(worker, &worker.memalign(2 * MIB, 100));
    };
    race(program, [&grow, &map_and_unmap, &trim]);
}

#[test]
fn large_blocks_are_split_merged_remapped_and_unmapped() {
    explore(300, || Program::run(4096, race_for_segments));
}

#[test]
fn large_blocks_survive_failing_system_calls() {
    use shuttle::rand::{Rng, thread_rng};
    explore(300, || {
        Program::run(4096, |program| {
            let [some, others] = thread_rng().r#gen::<[u64; 2]>();
            kernel(|kernel| kernel.refusals = some & others);
            race_for_segments(program);
        })
    });
}

#[test]
fn a_frozen_heap_serves_its_freezer_and_can_be_walked() {
    explore(2400, || {
        Program::run(4096, |program| {
            let work = |worker: &Worker| {
                churn(worker, SLOTS_PER_SLAB + 1, SLOT);
                let block = worker.malloc(CHUNK).unwrap();
                worker.free(worker.realloc(block, 9 * MIB));
            };
            let freeze = |worker: &Worker| {
                let frozen = program.heap.freeze();
                let own = [SLOT, CHUNK, 3 * MIB].map(|size| worker.malloc(size).unwrap());
                let (mut end, mut found) = (0, 0);
                frozen.walk(|entry| {
                    assert!(entry.address >= end && entry.size <= entry.room);
                    end = entry.address + entry.size;
                    let is_own = own.iter().any(|block| block.address == entry.address);
                    found += usize::from(is_own && entry.state == State::Used);
                });
                assert_eq!(found, own.len());
                drop(frozen);
                free(worker, &own);
            };
            race(program, [&work, &work, &freeze]);
        })
    });
}

/// An owner goes in and out of its cache, by fast paths and slow, while `take` tries to have it and
/// newcomers use whatever cache is going.
fn race_for_a_cache(program: &Program, take: &(dyn Fn(&Worker) + Sync)) {
    let is_over = AtomicBool::new(false);
    let own = |worker: &Worker| {
        for count in [2, 2, 1, 5]
            .into_iter()
            .cycle()
            .take_while(|_| !is_over.load(Relaxed))
        {
            churn(worker, count, 200);
            (0..4).for_each(|_| shuttle::thread::yield_now());
        }
    };
    let come_late = |worker: &Worker| {
        take(worker);
        alone(program, |newcomer| churn(newcomer, 3, 200));
        is_over.store(true, Relaxed);
    };
    race(program, [&own, &own, &come_late]);
}

#[test]
fn a_trim_takes_no_cache_that_is_in_use() {
    explore_counter(Counter::CachesReclaimed, 200, |program| {
        race_for_a_cache(program, &|worker| (0..2).for_each(|_| worker.trim(0)))
    });
}

#[test]
fn a_sweep_takes_no_cache_that_is_in_use() {
    explore_counter(Counter::CachesReclaimed, 200, |program| {
        race_for_a_cache(program, &|worker| {
            for pause in [0, 300, 300, -400, 300] {
                kernel(|kernel| kernel.now_ms = kernel.now_ms.strict_add_signed(pause));
                worker.run_tick();
            }
        })
    });
}

#[test]
fn threads_leave_an_arena_that_they_meet_in() {
    explore_counter(Counter::ArenaSwitches, 200, |program| {
        let work = |worker: &Worker| {
            let first = allocate(worker, 2, SLOT);
            churn(worker, 2, 9000);
            free(worker, &first);
            churn(worker, 2, SLOT);
        };
        race(program, [&work; 4]);
    });
}

#[test]
fn a_fork_finds_the_heap_whole_and_holds_no_call_up() {
    explore_counter(Counter::ForkFallbacks, 400, |program| {
        // The C library's, which a fork takes last.
        let lock = shuttle::sync::Mutex::new(());
        let older = alone(program, |worker| {
            [SLOT, 9000, 3 * SLICE].map(|size| worker.malloc(size))
        });
        let hold = |worker: &Worker| {
            let _guard = lock.lock().unwrap();
            let [slot, chunk, large] = older.map(Option::unwrap);
            let newer = [worker.realloc(slot, 100), worker.calloc(SLOT).unwrap()];
            free(
                worker,
                &[chunk, newer[0], large, worker.realloc(newer[1], 9000)],
            );
            worker.exit();
        };
        let work = |worker: &Worker| {
            churn(worker, 1, 3 * SLICE);
            churn(worker, 2, SLOT);
        };
        let fork = |worker: &Worker| {
            worker.begin_fork();
            program.heap.freeze().walk(|_| {});
            assert!(program.heap.arenas.list.is_frozen());
            churn(worker, 1, SLOT);
            let guard = lock.lock().unwrap();
            program.heap.audit();
            drop(guard);
            worker.end_fork();
        };
        race(program, [&hold, &work, &fork, &fork]);
    });
}

#[test]
fn another_class_reuses_a_slab_while_it_empties() {
    explore_counter(Counter::CrossClassBytes, 60, |program| {
        let survivors = alone(program, |worker| {
            let small = allocate(worker, 6 * SLICE / 500, 500);
            allocate(
                worker,
                IDLE_CLASS_SLAB_COUNT as usize * (SLOTS_PER_SLAB + 1),
                SLOT,
            );
            free(worker, small.chunks(40).flat_map(|group| &group[1..]));
            worker.trim(0);
            small.into_iter().step_by(40).collect::<Vec<_>>()
        });
        let fill = |worker: &Worker| {
            for block in allocate(worker, SLOTS_PER_SLAB, SLOT) {
                worker.free(worker.realloc(block, SLOT - 300));
            }
        };
        let empty = |worker: &Worker| {
            free(worker, &survivors);
            program
                .heap
                .freeze()
                .walk(|entry| assert!(entry.size <= entry.room));
            worker.trim(0);
        };
        race(program, [&fill, &fill, &empty]);
    });
}
