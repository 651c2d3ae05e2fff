//! Recognising junk in a number that the program is about to print.
//!
//! A 64-bit value names its block beyond doubt. A 32-bit value can equal half a junk word by chance,
//! so it is compared only with the latest guarded blocks, and only while the expected number of chance
//! matches for its call site stays under `MAX_CHANCE_MATCHES` in 2^32.

use std::hash::BuildHasher;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicUsize};

use rustc_hash::FxBuildHasher;

use super::fills;
use super::ledger::{self, Block};

const MAX_CHANCE_MATCHES: usize = 1 << 14;
/// The same for junk with a small number added, as in a counter that was never zeroed.
const MAX_CHANCE_NEAR_MATCHES: usize = 1 << 12;
/// Smaller integers are what programs usually print, so they are never taken for junk.
const MIN_MAGNITUDE: u32 = 1 << 24;

/// The addresses of the latest guarded blocks that were filled with junk, in a ring.
static CANDIDATES: [AtomicUsize; 512] = [const { AtomicUsize::new(0) }; _];
static CANDIDATE_COUNT: AtomicUsize = AtomicUsize::new(0);
/// How many 32-bit values have been compared, by the hash of their call site.
static ATTEMPT_COUNTS: [AtomicU32; 256] = [const { AtomicU32::new(0) }; _];

#[derive(Clone, Copy, PartialEq, Debug)]
pub enum Number {
    Int,
    /// A `long` or a pointer, which may have been widened from 32 bits.
    Word,
    /// It may have been widened from a `float`.
    Double,
}

pub fn add_candidate(block: &Block) {
    CANDIDATES[CANDIDATE_COUNT.fetch_add(1, Relaxed) % CANDIDATES.len()]
        .store(block.address, Relaxed);
}

/// The block from whose unwritten bytes `bits` was read. `site` is any number that names the call.
pub fn find_source(number: Number, bits: usize, site: usize) -> Option<Block> {
    let double = f64::from_bits(bits as u64);
    let half = match number {
        Number::Int => bits as u32,
        Number::Word if bits == bits as u32 as usize || bits == bits as i32 as usize => bits as u32,
        Number::Double if f64::from(double as f32) == double => (double as f32).to_bits(),
        Number::Word | Number::Double => return fills::find_junk_source(bits),
    };
    // The bare pattern is a constant in some programs.
    if half.cast_signed().unsigned_abs() < MIN_MAGNITUDE || half == fills::compute_junk(0) as u32 {
        return None;
    }
    find_half_source(half, site)
}

#[inline(never)]
fn find_half_source(value: u32, site: usize) -> Option<Block> {
    let candidates = &CANDIDATES[..CANDIDATE_COUNT.load(Relaxed).min(CANDIDATES.len())];
    let attempts = &ATTEMPT_COUNTS[FxBuildHasher.hash_one(site) as usize % ATTEMPT_COUNTS.len()];
    let attempt_count = attempts.load(Relaxed) as usize + 1;
    let chance_matches = attempt_count * 2 * candidates.len();
    if !(1..=MAX_CHANCE_MATCHES).contains(&chance_matches) {
        return None;
    }
    attempts.fetch_add(1, Relaxed);
    let distances = candidates.iter().map(|candidate| {
        let address = candidate.load(Relaxed);
        let junk = fills::compute_junk(address);
        (
            value
                .abs_diff(junk as u32)
                .min(value.abs_diff((junk >> u32::BITS) as u32)),
            address,
        )
    });
    let (distance, address) = distances.min()?;
    // The second factor of `attempt_count` keeps the sum over all attempts bounded.
    if 2 * distance as usize * chance_matches * attempt_count > MAX_CHANCE_NEAR_MATCHES {
        return None;
    }
    ledger::find(address)
}
