//! Deciding which moment is the peak of live memory, and when the heap is worth a survey for it.

use super::live::Sample;

/// Peaks below this are not worth a survey of their own.
const LOWEST: u64 = 128 << 10;
/// A peak is surveyed once live memory is about to fall this fraction below it,
const FALL: u64 = 32;
/// if it is higher than the last one surveyed by this fraction, or there is time to spare.
const RISE: u64 = 8;
/// Highs that differ by more than this fraction are never taken for equal.
const TIE: u64 = 256;
/// A growing heap has a new peak with every block. The clock is read after so many blocks,
const BLOCKS_PER_READING: u32 = 1024;
/// or a rise by this fraction, or when time is known to have passed.
const RISE_PER_READING: u64 = 128;

#[derive(Default)]
pub struct Peak {
    highest: u64,
    /// Of the estimate of live bytes. It is 0 while every live block stands for itself.
    variance: f64,
    /// What live samples stand for that have no say. Or else the peak would be whenever the
    /// heaviest sample of a temporary was live.
    hearsay: u64,
    surveyed: u64,
    /// Whether the next peak is to be surveyed however little it adds.
    pub has_time_to_spare: bool,
    timed: u64,
    blocks_until_reading: u32,
}

impl Peak {
    /// Whether this is the peak so far, now that a block has been added. Of two highs that samples
    /// cannot tell apart it is the later, because a heap gathers small things: SQLite's two differ
    /// by 744 bytes in 14 MiB.
    pub fn rises_to(&mut self, live: u64, added: Sample) -> bool {
        if added.is_hearsay {
            self.hearsay += added.weight();
            return false;
        }
        let live = live - self.hearsay;
        self.variance += variance(added);
        self.blocks_until_reading = self.blocks_until_reading.saturating_sub(1);
        let is_peak = match self.highest.checked_sub(live) {
            None => true,
            Some(short) => short < self.highest / TIE && (short as f64).powi(2) < self.variance,
        };
        self.highest = self.highest.max(live);
        if is_peak && self.has_time_to_spare {
            self.surveyed = 0;
        }
        is_peak
    }

    pub fn freed(&mut self, sample: Sample) {
        match sample.is_hearsay {
            true => self.hearsay -= sample.weight(),
            false => self.variance -= variance(sample),
        }
    }

    pub fn time_has_passed(&mut self) {
        self.blocks_until_reading = 0;
    }

    /// Whether the time of an earlier peak would be too far off for this one.
    pub fn take_reading(&mut self) -> bool {
        let is_due = self.blocks_until_reading == 0
            || self.highest - self.timed > self.timed / RISE_PER_READING;
        if is_due {
            (self.timed, self.blocks_until_reading) = (self.highest, BLOCKS_PER_READING);
        }
        is_due
    }

    /// Whether to survey before a block is `freed` from so many `live` bytes.
    pub fn take_survey(&mut self, live: u64, freed: impl FnOnce() -> Option<Sample>) -> bool {
        let left = |freed: Sample| (live - self.hearsay).saturating_sub(freed.amount().bytes);
        let is_due = self.highest > LOWEST.max(self.surveyed + self.surveyed / RISE)
            && freed().is_some_and(|freed| {
                !freed.is_hearsay && left(freed) < self.highest - self.highest / FALL
            });
        if is_due {
            (self.surveyed, self.has_time_to_spare) = (self.highest, false);
        }
        is_due
    }
}

/// What a sample adds to that of a sum of them, at most.
fn variance(sample: Sample) -> f64 {
    (sample.weight() as f64).powi(2)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::profile::sampler::Lane;

    #[test]
    fn hearsay_neither_makes_a_peak_nor_hides_a_later_one() {
        let (mut peak, exact) = (Peak::default(), Sample::new(1000, 1000, Lane(0)));
        let mut rumour = Sample::new(16, 500_000, Lane(1));
        rumour.is_hearsay = true;
        assert!(peak.rises_to(1000, exact));
        assert!(!peak.rises_to(501_000, rumour));
        assert!(peak.rises_to(502_000, exact));
        peak.freed(rumour);
        assert!(peak.rises_to(3000, exact));
        assert!(!peak.rises_to(2000, exact));
    }
}
