//! How densely each lane is sampled, when the user has not fixed the interval.
//!
//! Samples go where the live bytes are. A lane's interval grows with what its samples have cost
//! lately, and grows faster if it holds little of the heap: bash frees ten million tiny strings
//! around the few that it keeps.

use super::sampler::{LANES, Lane};

/// So many blocks are recorded before sampling starts.
const EXACT_AT_FIRST: u32 = 2000;
/// A stack that is new must be unwound, written down and named. g++ has tens of thousands.
const COST_OF_A_STACK: u64 = 4;
/// Each sample adds a quarter of a byte to its lane's interval, if the lane holds one part in so
/// many of the heap. One that holds less is sampled more sparsely,
const LARGE_SHARE: u64 = 16;
/// by up to this factor, and by no more than its cost: a few samples cannot show that it keeps nothing.
const SPARSEST: u64 = 1024;
/// No site needs to be known to better than one part in so many of the heap.
const FINEST: u64 = 3000;
/// Nor does a lane that holds much of it need more live samples than this.
const AMPLE: u64 = 400;
/// A lone sample of this part of the heap is most likely one of many temporaries.
const HEARSAY: u64 = 512;

/// Bytes that are live, and the most that have been lately.
#[derive(Clone, Copy, Default)]
struct Level {
    live: u64,
    high: u64,
}

pub struct Pace {
    exact_left: u32,
    heap: Level,
    /// With the cost of each.
    lanes: Vec<(Level, u64)>,
}

impl Default for Pace {
    fn default() -> Self {
        Self {
            exact_left: EXACT_AT_FIRST,
            heap: Level::default(),
            lanes: vec![Default::default(); LANES],
        }
    }
}

impl Pace {
    /// Call it before the sample is [`kept`](Self::kept): until others join it, it vouches for
    /// no more than its own `size`.
    pub fn sampled(&mut self, lane: Lane, size: u64, is_new_stack: bool) {
        let (level, cost) = &mut self.lanes[lane.index()];
        *cost += 1 + COST_OF_A_STACK * u64::from(is_new_stack);
        level.high = level.high.max(level.live + size);
        self.heap.high = self.heap.high.max(self.heap.live);
        match self.exact_left {
            0 => self.adjust(lane),
            1 => self.adjust_all(),
            _ => {}
        }
        self.exact_left = self.exact_left.saturating_sub(1);
    }

    /// Whether a sample that stands for so many bytes would be the only sign that its lane holds much.
    pub fn is_hearsay(&self, lane: Lane, bytes: u64) -> bool {
        bytes > self.heap.high / HEARSAY && bytes > self.lanes[lane.index()].0.live
    }

    pub fn kept(&mut self, lane: Lane, bytes: u64) {
        self.lanes[lane.index()].0.live += bytes;
        self.heap.live += bytes;
    }

    pub fn freed(&mut self, lane: Lane, bytes: u64) {
        self.lanes[lane.index()].0.live -= bytes;
        self.heap.live -= bytes;
    }

    /// Forgets half of the past, so that a server is sampled as well on its last day as on its first.
    pub fn age(&mut self) {
        let fade = |level: &mut Level| level.high = level.live.max(level.high / 2);
        fade(&mut self.heap);
        for (level, cost) in &mut self.lanes {
            fade(level);
            *cost /= 2;
        }
        if self.exact_left == 0 {
            self.adjust_all();
        }
    }

    fn adjust_all(&self) {
        (0..LANES as u16).for_each(|lane| self.adjust(Lane(lane)));
    }

    fn adjust(&self, lane: Lane) {
        lane.set_interval(self.interval(lane));
    }

    fn interval(&self, lane: Lane) -> u64 {
        let (level, cost) = self.lanes[lane.index()];
        let sparseness = (self.heap.high / LARGE_SHARE / (level.high + 1)).min(cost);
        let interval = cost * sparseness.clamp(1, SPARSEST) / 4;
        (interval.max(self.heap.high / FINEST)).max(level.high / AMPLE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Each lane has had a thousand samples, and has kept so many bytes.
    fn after_keeping<const N: usize>(kept: [u64; N]) -> Pace {
        let mut pace = Pace::default();
        for _ in 0..1000 {
            for (lane, bytes) in (0..).map(Lane).zip(kept) {
                pace.sampled(lane, 0, false);
                pace.kept(lane, bytes / 1000);
            }
        }
        pace
    }

    #[test]
    fn samples_go_to_the_lanes_whose_share_is_in_doubt() {
        let pace = after_keeping([20 * MIB, MIB, 0]);
        let [most, some, none] = [0, 1, 2].map(|lane| pace.interval(Lane(lane)));
        assert!((300..500).contains(&(20 * MIB / most)));
        assert!((100..200).contains(&(MIB / some)));
        assert!(none > 4 * most);
    }

    #[test]
    fn only_a_heavy_sample_in_a_lane_that_holds_less_is_hearsay() {
        let pace = after_keeping([20 * MIB, 0]);
        assert!(pace.is_hearsay(Lane(1), MIB / 4));
        assert!(!pace.is_hearsay(Lane(0), MIB / 4) && !pace.is_hearsay(Lane(1), 4096));
    }
}
