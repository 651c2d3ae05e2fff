//! Choosing which allocations to record, and how many bytes each stands for.
//!
//! A thread's allocated bytes are cut into strata, and one random byte of each is sampled. That is
//! unbiased as Poisson sampling is, and has less variance. Allocations are dealt into lanes by their
//! size and the depth of the stack, and each lane has its own strata, so a site that has a lane to
//! itself is counted almost exactly. [`Pace`](super::pace::Pace) decides how wide each lane's are.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU64, AtomicUsize};

use kerf_records::profile::WIDEST_FIXED_INTERVAL;

use super::clock;
use crate::sys;

/// Larger blocks have lanes apart, where the traffic in small ones cannot widen their strata.
const SMALL: usize = 8 << 10;
const SMALL_LANES: usize = 512;
/// Beyond this many doublings of [`SMALL`], every block is recorded.
const DOUBLINGS: usize = 8;
const DEPTHS_OF_SMALL: usize = 16;
const DEPTHS_OF_LARGE: usize = 4;
pub const LANES: usize = SMALL_LANES + DOUBLINGS * DEPTHS_OF_LARGE;

const ADAPTIVE: usize = usize::MAX;
static FIXED_INTERVAL: AtomicUsize = AtomicUsize::new(ADAPTIVE);
static WIDTHS: [AtomicU8; LANES] = [const { AtomicU8::new(0) }; LANES];
static SEEDS: AtomicU64 = AtomicU64::new(0);

pub fn start(interval: Option<usize>) {
    FIXED_INTERVAL.store(interval.unwrap_or(ADAPTIVE), Relaxed);
    SEEDS.store(clock::since_1970().as_nanos() as u64, Relaxed);
}

pub fn is_adaptive() -> bool {
    FIXED_INTERVAL.load(Relaxed) == ADAPTIVE
}

/// Whether every block is recorded, now and later.
pub fn takes_all() -> bool {
    FIXED_INTERVAL.load(Relaxed) == 0
}

/// Whether every block has been recorded so far.
pub fn has_taken_all() -> bool {
    Lane(0).width() == Width::NONE
}

#[derive(Clone, Copy, Default)]
pub struct Lane(pub u16);

impl Lane {
    #[inline(always)]
    fn of_small(size: usize, depth: usize) -> Self {
        let mixed = (size as u32).wrapping_mul(0x9e37_79b1) >> (u32::BITS - SMALL_LANES.ilog2());
        Self(mixed as u16 ^ (depth % DEPTHS_OF_SMALL) as u16)
    }

    pub fn of(size: usize, depth: usize) -> Self {
        let Some(doublings) = (size / SMALL).checked_ilog2() else {
            return Self::of_small(size, depth);
        };
        let row = (doublings as usize).min(DOUBLINGS - 1);
        Self((SMALL_LANES + row * DEPTHS_OF_LARGE + depth % DEPTHS_OF_LARGE) as u16)
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        self.0.into()
    }

    /// Strata that start from now on are about this long.
    pub fn set_interval(self, bytes: u64) {
        WIDTHS[self.index()].store(Width::near(bytes).0, Relaxed);
    }

    fn width(self) -> Width {
        match FIXED_INTERVAL.load(Relaxed) {
            ADAPTIVE => Width(WIDTHS[self.index()].load(Relaxed)),
            0 => Width::NONE,
            _ => Width::NARROWEST,
        }
    }
}

/// The stack pointer, in the steps that it takes. Calls from one place mostly agree in it.
#[inline(always)]
pub fn depth() -> usize {
    sys::stack_pointer() / 16
}

/// The length of a stratum in four bits: none, the fixed interval, or a power of two.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Width(u8);

impl Width {
    /// Every block is recorded.
    const NONE: Self = Self(0);
    const NARROWEST: Self = Self(1);
    const WIDEST: Self = Self(15);
    /// So they run from 32 bytes to 512 KiB.
    const UNIT: usize = 16;

    fn near(bytes: u64) -> Self {
        let doublings = (bytes.saturating_add(bytes / 2) / Self::UNIT as u64).checked_ilog2();
        Self(doublings.unwrap_or(0) as u8).clamp(Self::NARROWEST, Self::WIDEST)
    }

    fn bytes(self) -> usize {
        match FIXED_INTERVAL.load(Relaxed) {
            _ if self == Self::NONE => 0,
            ADAPTIVE => Self::UNIT << self.0,
            fixed => fixed,
        }
    }
}

/// The stratum of a lane's next sampled byte: its width, and how much of it lies beyond that byte.
#[derive(Clone, Copy)]
struct Stratum(u32);

impl Stratum {
    const BEYOND_BITS: u32 = WIDEST_FIXED_INTERVAL.ilog2();

    fn new(width: Width, beyond: usize) -> Self {
        const { assert!((Width::WIDEST.0 as u32).leading_zeros() >= Self::BEYOND_BITS) };
        Self(u32::from(width.0) << Self::BEYOND_BITS | beyond as u32)
    }

    fn width(self) -> Width {
        Width((self.0 >> Self::BEYOND_BITS) as u8)
    }

    fn beyond(self) -> usize {
        self.0 as usize % (1 << Self::BEYOND_BITS)
    }
}

thread_local!(static THREAD: Sampler = const { Sampler::new() });
/// From the thread pointer to [`THREAD`]. The library's storage is static, so this is the same in
/// every thread, and it spares `malloc` a call.
static DISTANCE: AtomicUsize = AtomicUsize::new(0);

/// Must precede [`skips`].
pub fn locate() {
    let address = THREAD.with(std::ptr::from_ref).expose_provenance();
    DISTANCE.store(address.wrapping_sub(sys::thread_pointer()), Relaxed);
}

#[inline(always)]
fn with_thread<T>(work: impl FnOnce(&Sampler) -> T) -> T {
    let address = sys::thread_pointer().wrapping_add(DISTANCE.load(Relaxed));
    // SAFETY: that is this thread's `THREAD`, for `locate` ran before the profiler was chosen.
    work(unsafe { sys::at(address).as_ref() })
}

/// Counts an allocation that will not be sampled. If this is false, [`weigh`] must follow.
#[inline(always)]
pub fn skips(size: usize, depth: usize) -> bool {
    size < SMALL && with_thread(|thread| thread.skips(Lane::of_small(size, depth), size))
}

/// How many bytes an allocation stands for, if it is to be recorded.
pub fn weigh(size: usize, lane: Lane) -> Option<usize> {
    with_thread(|thread| thread.weigh(lane, size, lane.width()))
}

struct Sampler {
    /// By lane: bytes up to and including the next sampled one.
    until_sample: [Cell<u32>; LANES],
    strata: [Cell<Stratum>; LANES],
    seed: Cell<Option<u64>>,
}

impl Sampler {
    const fn new() -> Self {
        Self {
            until_sample: [const { Cell::new(0) }; _],
            strata: [const { Cell::new(Stratum(0)) }; _],
            seed: Cell::new(None),
        }
    }

    #[inline(always)]
    fn skips(&self, lane: Lane, size: usize) -> bool {
        let until = &self.until_sample[lane.index()];
        let (left, size) = (until.get(), size as u32);
        if size < left {
            until.set(left - size);
        }
        size < left
    }

    fn weigh(&self, lane: Lane, size: usize, wanted: Width) -> Option<usize> {
        let (until, stratum) = (&self.until_sample[lane.index()], &self.strata[lane.index()]);
        // A stratum is at least half as wide as the last, so two sampled bytes lie within three
        // widths. A block of that size is never skipped, and stands for itself. It has used up
        // the stratum, and the next allocation starts another.
        let current = stratum.get().width();
        let next = wanted.max(Width(current.0.saturating_sub(1)));
        if size >= (2 + usize::from(is_adaptive())) * current.max(next).bytes() {
            stratum.set(Stratum::new(Width::NONE, 0));
            until.set(0);
            return Some(size);
        }
        let (mut rest, mut weight) = (size, 0);
        while !self.skips(lane, rest) {
            let sampled = self.pick(next.bytes());
            let passed = stratum.replace(Stratum::new(next, next.bytes() - sampled));
            weight += passed.width().bytes();
            rest -= until.replace((passed.beyond() + sampled) as u32) as usize;
        }
        (weight > 0).then_some(weight)
    }

    fn pick(&self, interval: usize) -> usize {
        let fresh = || fastrand::Rng::with_seed(SEEDS.fetch_add(1, Relaxed)).u64(..);
        let mut random = fastrand::Rng::with_seed(self.seed.get().unwrap_or_else(fresh));
        let byte = random.usize(1..=interval);
        self.seed.set(Some(random.get_seed()));
        byte
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_size_is_estimated_without_bias_while_the_strata_widen_and_narrow() {
        const SIZES: [usize; 5] = [24, 700, 2100, 3100, 7000];
        const ROUNDS: usize = 200_000;
        let sampler = Sampler::new();
        sampler.seed.set(Some(1));
        let mut random = fastrand::Rng::with_seed(2);
        let mut estimates = [0; SIZES.len()];
        for _ in 0..ROUNDS {
            for (size, estimate) in SIZES.into_iter().zip(&mut estimates) {
                if !sampler.skips(Lane(0), size) {
                    let wanted = Width(random.u8(1..=8));
                    *estimate += sampler.weigh(Lane(0), size, wanted).unwrap_or(0);
                }
            }
        }
        for (size, estimate) in SIZES.into_iter().zip(estimates) {
            let ratio = estimate as f64 / (size * ROUNDS) as f64;
            let slack = if size < 100 { 0.06 } else { 0.01 };
            assert!((ratio - 1.0).abs() < slack, "{size}: {ratio}");
        }
    }
}
