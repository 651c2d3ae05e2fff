//! Any bytes, read as calls by a few threads that take turns.

use std::array;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::blocks::Filled;
use super::input::Input;
use super::program::{Program, StalledLock, kernel};
use super::worker::Worker;
use crate::size::SLICE;
use crate::sys::clib;

/// Past so many bytes or blocks the program frees before it allocates, which keeps a run quick.
const MAX_BYTES: usize = 48 << 20;
const MAX_BLOCKS: usize = 6000;
/// One operation allocates about this much at most, unless in a single block.
const BATCH_BYTES: usize = 1 << 20;

/// Panics or aborts if the heap does anything wrong.
pub fn run_script(bytes: &[u8]) {
    let mut input = Input(bytes);
    Program::run([4096, 4096, 16384, 65536][input.below(4)], |program| {
        kernel(|kernel| kernel.space.purges = input.below(8) != 7);
        if input.below(4) == 3 {
            kernel(|kernel| kernel.space.narrow_window());
        }
        let mut script = Script {
            program,
            input,
            workers: array::from_fn(|_| program.spawn()),
            current: 0,
            held: Vec::new(),
        };
        while !script.input.0.is_empty() {
            script.step();
        }
        script.workers.iter().for_each(Worker::exit);
    });
}

struct Script<'a> {
    program: &'a Program,
    input: Input<'a>,
    workers: [Worker<'a>; 4],
    current: usize,
    held: Vec<Filled>,
}

impl<'a> Script<'a> {
    fn worker(&self) -> &Worker<'a> {
        &self.workers[self.current]
    }

    fn switch_to(&mut self, worker: usize) {
        self.current = worker;
        kernel(|kernel| kernel.thread = worker + 1);
    }

    fn step(&mut self) {
        match self.input.below(76) {
            0..44 => self.call(),
            44..46 => self.relocate(),
            46..51 => {
                let worker = self.input.below(self.workers.len());
                self.switch_to(worker)
            }
            51..53 => self.end_thread(),
            53..56 => {
                let pause = [5, 25, 100, 300, 300, 5000, -3, -900][self.input.below(8)];
                kernel(|kernel| kernel.now_ms = kernel.now_ms.saturating_add_signed(pause))
            }
            56 => {
                let pad = [0, 0, 1 << 20][self.input.below(3)];
                self.worker().trim(pad)
            }
            57 => self.change_a_setting(),
            58 => {
                let refusals = (self.input.below(1 << 16) << self.input.below(8)) as u64;
                let persist = self.input.below(4) == 0;
                kernel(|kernel| kernel.refusals = if persist { !refusals } else { refusals })
            }
            59 => self.program.map_own_page(),
            60..62 => self.meet_another_thread(),
            62..64 => self.fork(),
            64 => self.loop_over_a_huge_block(),
            65..67 => self.change_pages(),
            67..71 => self.protect_blocks(),
            _ => self.program.audit(),
        }
    }

    /// One of the calls that never wait for a fork.
    fn call(&mut self) {
        match self.input.below(44) {
            0..12 => self.allocate(Worker::malloc),
            12..17 => self.allocate(Worker::calloc),
            17..24 => {
                let most = [4, 4, 9, 20][self.input.below(4)];
                let align = 16 << self.input.below(most);
                self.allocate(|worker, size| worker.memalign(align, size))
            }
            24..32 => self.reallocate(),
            _ => self.free(),
        }
    }

    fn meet_another_thread(&mut self) {
        let other = StalledLock::new(&self.worker().get_arena().state);
        kernel(|kernel| kernel.held_lock = Some(Box::new(other)));
        self.call();
        drop(kernel(|kernel| kernel.held_lock.take()));
    }

    /// Any thread may make calls or end while the heap is closed, and the forker may walk it.
    fn fork(&mut self) {
        let (program, forker) = (self.program, self.current);
        let (is_child, trims_first) = (self.input.below(3) == 0, self.input.below(2) == 0);
        if is_child && trims_first {
            self.worker().trim(0);
        }
        self.worker().begin_fork();
        for _ in 0..self.input.below(6) {
            let worker = self.input.below(self.workers.len());
            self.switch_to(worker);
            match self.input.below(8) {
                0 if worker == forker => program.heap.freeze().walk(|_| {}),
                0 => self.end_thread(),
                _ => self.call(),
            }
        }
        self.switch_to(forker);
        if is_child {
            for other in (0..self.workers.len()).filter(|&other| other != forker) {
                self.workers[other].die();
                self.workers[other] = program.spawn();
            }
            self.worker().become_child();
            program.has_lost_caches.fetch_or(!trims_first, Relaxed);
        }
        self.worker().end_fork();
    }

    /// Frees blocks that are always mapped, whose page state no later block may have.
    fn loop_over_a_huge_block(&mut self) {
        let size = (32 << 20) + self.input.size() % (4 << 20);
        let call = [Worker::malloc, Worker::calloc][self.input.below(2)];
        for _ in 0..self.input.below(8) {
            call(self.worker(), size).inspect(|&block| self.worker().free(block));
        }
        let Some(mut block) = call(self.worker(), size) else {
            return;
        };
        if self.input.below(2) == 0 {
            let whole = self.input.below(2) == 0;
            self.worker().change_pages(block, whole);
            let new_size = [size, size - SLICE, size + SLICE][self.input.below(3)];
            block = self.worker().realloc(block, new_size);
        }
        self.worker().free(block);
        if !self.is_full() {
            let block = call(self.worker(), size);
            self.held.extend(block);
        }
    }

    fn change_pages(&mut self) {
        if let Some(index) = self.choose_block() {
            let whole = self.input.below(2) == 0;
            self.worker().change_pages(self.held[index], whole);
        }
    }

    fn protect_blocks(&mut self) {
        let stretch = self.choose_stretch();
        self.held[stretch]
            .iter()
            .for_each(|&block| self.program.blocks().protect(block));
    }

    fn is_full(&self) -> bool {
        let bytes: usize = self.held.iter().map(|block| block.usable).sum();
        bytes > MAX_BYTES || self.held.len() > MAX_BLOCKS
    }

    fn allocate(&mut self, call: impl Fn(&Worker<'a>, usize) -> Option<Filled>) {
        if self.is_full() {
            return self.free();
        }
        let (size, count) = (self.input.size(), self.input.count());
        let mut bytes = 0;
        for _ in 0..count {
            let Some(block) = call(self.worker(), size) else {
                break;
            };
            // A large alignment costs address space as a large size does.
            let last = self.held.last().unwrap_or(&block).address;
            bytes += block.usable + (1 << (block.address | last).trailing_zeros());
            self.held.push(block);
            if bytes > BATCH_BYTES {
                break;
            }
        }
    }

    /// Goes to a new size, and then on from it in small steps up or down.
    fn reallocate(&mut self) {
        let Some(index) = self.choose_block() else {
            return;
        };
        let mut size = match self.input.below(2) {
            0 => self.input.size(),
            _ => self.held[index].usable,
        };
        let (steps, sixteenths) = (1 + self.input.below(4), 8 + self.input.below(16));
        for _ in 0..steps {
            self.held[index] = self.worker().realloc(self.held[index], size.min(40 << 20));
            size = size * sixteenths / 16 + 8;
        }
    }

    fn relocate(&mut self) {
        let stretch = self.choose_stretch();
        for block in &mut self.held[stretch] {
            *block = self.workers[self.current].relocate(*block);
        }
    }

    /// Frees a stretch of blocks in the order they came, or all but one in every few of them.
    fn free(&mut self) {
        let stretch = self.choose_stretch();
        let keep_one_in = [2, 7, 60, usize::MAX][self.input.below(4)];
        let mut position = 0;
        let doomed = self.held.extract_if(stretch, |_| {
            position += 1;
            position % keep_one_in != 0
        });
        doomed.for_each(|block| self.workers[self.current].free(block));
    }

    fn choose_block(&mut self) -> Option<usize> {
        let count = self.held.len();
        let among = count.min([1, 8, 256, usize::MAX][self.input.below(4)]);
        (count > 0).then(|| count - 1 - self.input.below(among))
    }

    fn choose_stretch(&mut self) -> Range<usize> {
        let first = self.choose_block().unwrap_or(0);
        first..self.held.len().min(first + 2 * self.input.count())
    }

    fn end_thread(&mut self) {
        let how = self.input.below(4);
        match how {
            0 => self.worker().die(),
            _ => self.worker().exit(),
        }
        // Otherwise it goes on without a record, as in a late destructor.
        if how < 3 {
            self.workers[self.current] = self.program.spawn();
        }
    }

    fn change_a_setting(&mut self) {
        let (parameter, value) = match self.input.below(10) {
            0 => (clib::M_MMAP_THRESHOLD, self.input.size()),
            1 => (clib::M_TRIM_THRESHOLD, self.input.size()),
            2 => (clib::M_TOP_PAD, self.input.size()),
            3 => (clib::M_MMAP_MAX, self.input.below(8)),
            4 => (clib::M_ARENA_MAX, self.input.below(3)),
            5 => (clib::M_PERTURB, self.input.below(256)),
            6 => (clib::M_TRIM_THRESHOLD, usize::MAX),
            7 => (clib::M_TOP_PAD, usize::MAX),
            _ => (clib::M_PERTURB, 0),
        };
        self.worker().mallopt(parameter, value);
    }
}

#[cfg(test)]
pub fn seeds(usual: &str) -> Range<u64> {
    let seeds = std::env::var("MODEL_SEEDS").unwrap_or(usual.into());
    let (first, end) = seeds.split_once("..").expect("MODEL_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[cfg(test)]
pub fn random_script(seed: u64) -> Vec<u8> {
    let mut script = vec![0; 40 << (seed % 7)];
    fastrand::Rng::with_seed(seed).fill(&mut script);
    script
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `MODEL_SEEDS=FIRST..END` tries other seeds.
    #[test]
    fn random_scripts_agree_with_the_model() {
        for seed in seeds("0..200") {
            println!("seed {seed}");
            run_script(&random_script(seed));
        }
    }
}
