//! What hundreds of threads cost, on more cores than the machine has.

use std::sync::Mutex;

use shuttle::scheduler::RandomScheduler;
use shuttle::{Config, MaxSteps, Runner};

use super::blocks::Filled;
use super::program::{Program, kernel};
use super::worker::Worker;
use crate::size::HUGE_PAGE;
use crate::sys::simulated::threads::interleave;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const A_DAY_MS: u64 = 24 * 60 * 60 * 1000;
const CORES: usize = 64;

/// Takes blocks of many sizes, up to `largest` bytes.
fn allocate(worker: &Worker, seed: usize, count: usize, largest: usize) -> Vec<Filled> {
    let mut sizes = fastrand::Rng::with_seed(seed as u64);
    let mut size = || sizes.usize(..largest) >> sizes.usize(..4);
    (0..count).map(|_| worker.malloc(size()).unwrap()).collect()
}

fn serve_a_request(worker: &Worker, seed: usize) {
    let blocks = allocate(worker, seed, 24, 2 * KIB);
    blocks.into_iter().for_each(|block| worker.free(block));
}

fn resident() -> usize {
    kernel(|kernel| kernel.space.resident_bytes())
}

/// Each core runs its share of the threads in turn, and is interrupted at every step of a lock.
fn run_on_every_core(threads: &[Mutex<Worker>], round: usize) {
    let core = |number: usize| {
        move || {
            for (index, thread) in threads.iter().enumerate().skip(number).step_by(CORES) {
                serve_a_request(&thread.lock().unwrap(), round * threads.len() + index);
            }
        }
    };
    let cores: Vec<_> = (0..CORES).map(core).collect();
    interleave(&cores.iter().map(|core| core as _).collect::<Vec<_>>());
}

/// Returns the resident bytes per thread once all of them are idle.
fn serve_and_rest(program: &Program) -> usize {
    let threads: Vec<_> = (0..5 * CORES)
        .map(|_| Mutex::new(program.spawn()))
        .collect();
    kernel(|kernel| kernel.now_ms += A_DAY_MS);
    (0..2).for_each(|round| run_on_every_core(&threads, round));
    let arenas = program.heap.arenas.iter().count();
    assert!((CORES / 4..=2 * CORES).contains(&arenas), "{arenas} arenas");
    assert!(resident() < CORES * 512 * KIB, "{} at work", resident());

    // As when the process is restored from a checkpoint.
    kernel(|kernel| kernel.now_ms -= A_DAY_MS);
    let main = program.spawn();
    for _ in 0..200 {
        kernel(|kernel| kernel.now_ms += 10);
        main.run_tick();
    }
    let stats = program.heap.get_stats(None);
    assert_eq!((stats.live, stats.idle), (0, 0));
    let bytes_per_thread = resident() / threads.len();
    main.exit();
    threads.iter().for_each(|it| it.lock().unwrap().exit());
    bytes_per_thread
}

fn with_random_schedules(count: usize, body: fn(&Program)) {
    let mut config = Config::new();
    (config.stack_size, config.max_steps) = (MIB, MaxSteps::None);
    Runner::new(RandomScheduler::new_from_seed(1, count), config)
        .run(move || Program::run(4096, body));
}

#[test]
fn arenas_follow_the_cores_and_parked_threads_keep_no_blocks() {
    with_random_schedules(3, |program| _ = serve_and_rest(program));
}

#[test]
fn parked_threads_keep_little_metadata() {
    with_random_schedules(3, |program| {
        let bytes = serve_and_rest(program);
        assert!(bytes < 8 * KIB, "{bytes} resident bytes per thread");
    });
}

#[test]
fn threads_that_grow_at_once_leave_little_dirty_memory() {
    with_random_schedules(3, |program| {
        let grow = || {
            let worker = program.spawn();
            (0..400).for_each(|_| _ = worker.malloc(3500).unwrap());
            worker.exit();
        };
        interleave(&[&grow as _; 16]);
        let dirty_bytes = program.heap.get_totals(None).dirty;
        assert!(dirty_bytes < HUGE_PAGE, "{dirty_bytes} dirty bytes");
    });
}

/// As under an interpreter's lock: whichever thread runs makes garbage, or collects everyone's.
#[test]
fn threads_that_take_turns_share_one_arena() {
    const GARBAGE: usize = 6 * MIB;
    Program::run(4096, |program| {
        let threads = [(); 25].map(|()| program.spawn());
        let (mut garbage, mut live, mut peak) = (Vec::new(), 0, 0);
        for (turn, worker) in threads.iter().cycle().take(150).enumerate() {
            kernel(|kernel| kernel.now_ms += 5);
            let blocks = allocate(worker, turn, 200, 2 * KIB);
            live += blocks.iter().map(|block| block.usable).sum::<usize>();
            garbage.extend(blocks);
            if live > GARBAGE {
                peak = peak.max(resident());
                for (_, block) in garbage.drain(..).enumerate().filter(|it| it.0 % 50 != 0) {
                    live -= block.usable;
                    worker.free(block);
                }
            }
        }
        assert_eq!(program.heap.arenas.iter().count(), 1);
        assert!((GARBAGE..2 * GARBAGE).contains(&peak), "{peak} at the peak");
        threads.iter().for_each(Worker::exit);
    });
}
