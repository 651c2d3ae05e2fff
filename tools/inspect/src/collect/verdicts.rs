//! Deciding which call sites leak.
//!
//! A block that nothing seems to point at may be held by an offset, as in fontconfig, or through
//! the kernel. What tells a leak from that is that it never stops. So a site's lost blocks are freed
//! only once they have kept growing, and only while sparing them would cost real memory.

use std::collections::TryReserveError;

/// A site is suspect once its lost bytes have reached a new height at so many collections.
const RISES: u8 = 3;
/// What suspects may keep between them, if that is more than their share of the reachable heap.
const LEAST_TOLERATED: usize = 16 << 20;
const TOLERATED_SHARE: usize = 4;

#[derive(Clone, Copy, Default)]
struct Record {
    /// Bytes that nothing points at.
    lost: usize,
    most_lost: usize,
    /// Those, and the leaked bytes that sparing them keeps alive.
    cost: usize,
    rises: u8,
    has_just_risen: bool,
    is_hider: bool,
    is_leaking: bool,
}

impl Record {
    fn is_open(&self) -> bool {
        !self.is_hider && !self.is_leaking
    }
}

/// Sites are small numbers. A collection calls [`begin`](Self::begin), [`count`](Self::count) for
/// each lost block and [`weigh`](Self::weigh), and then [`charge`](Self::charge) for each spared
/// block and [`convict`](Self::convict) until that changes nothing.
pub struct Verdicts {
    records: Vec<Record>,
    tolerated: usize,
}

impl Verdicts {
    pub const fn new() -> Self {
        Self {
            records: Vec::new(),
            tolerated: LEAST_TOLERATED,
        }
    }

    pub fn begin(&mut self, is_hider: impl Fn(usize) -> bool) {
        for (site, record) in self.records.iter_mut().enumerate() {
            (record.lost, record.cost, record.is_hider) = (0, 0, is_hider(site));
            record.is_leaking &= !record.is_hider;
        }
    }

    #[inline]
    pub fn count(&mut self, site: usize, bytes: usize) -> Result<(), TryReserveError> {
        if site >= self.records.len() {
            self.records.try_reserve(site + 1 - self.records.len())?;
            self.records.resize(site + 1, Record::default());
        }
        self.records[site].lost += bytes;
        Ok(())
    }

    pub fn weigh(&mut self, reachable: usize) {
        self.tolerated = LEAST_TOLERATED.max(reachable / TOLERATED_SHARE);
        for record in &mut self.records {
            record.has_just_risen = record.lost > record.most_lost;
            record.rises = record.rises.saturating_add(record.has_just_risen.into());
            record.most_lost = record.most_lost.max(record.lost);
        }
    }

    #[inline]
    pub fn is_leaking(&self, site: usize) -> bool {
        self.records[site].is_leaking
    }

    pub fn charge(&mut self, site: usize, bytes: usize) {
        self.records[site].cost += bytes;
    }

    /// Convicts the costliest suspects until the rest can be tolerated, and says whether there were
    /// any. If so, the charges are to be made afresh.
    ///
    /// When an allocation of `refused` bytes has failed, one rise is enough, provided that freeing
    /// could make that much room.
    pub fn convict(&mut self, refused: Option<usize>) -> bool {
        let is_rising = |record: &Record| record.is_open() && record.has_just_risen;
        let is_urgent = refused.is_some_and(|size| size <= self.cost_of(is_rising));
        let is_suspect =
            |record: &Record| is_rising(record) && (is_urgent || record.rises >= RISES);
        let mut cost = self.cost_of(is_suspect);
        if cost <= self.tolerated {
            return false;
        }
        let mut suspects: Vec<_> = self
            .records
            .iter_mut()
            .filter(|record| is_suspect(record))
            .collect();
        suspects.sort_unstable_by_key(|record| record.cost);
        while cost > self.tolerated
            && let Some(costliest) = suspects.pop()
        {
            costliest.is_leaking = true;
            cost -= costliest.cost;
        }
        self.records.iter_mut().for_each(|record| record.cost = 0);
        true
    }

    /// Whether much is being spared only for want of more collections.
    pub fn is_undecided(&self) -> bool {
        self.cost_of(|record| record.is_open() && record.has_just_risen) > self.tolerated
    }

    fn cost_of(&self, test: impl Fn(&Record) -> bool) -> usize {
        let chosen = self.records.iter().filter(|record| test(record));
        chosen.map(|record| record.cost).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// Each row has every site's lost MiB at one collection. Returns the sites that leak.
    fn judge<const N: usize>(
        rows: &[[usize; N]],
        hider: Option<usize>,
        refused: Option<usize>,
    ) -> Vec<usize> {
        let mut verdicts = Verdicts::new();
        for row in rows {
            verdicts.begin(|site| Some(site) == hider);
            (0..N).for_each(|site| verdicts.count(site, row[site] * MIB).unwrap());
            verdicts.weigh(0);
            (0..N).for_each(|site| verdicts.charge(site, row[site] * MIB));
            verdicts.convict(refused);
        }
        (0..N).filter(|&site| verdicts.is_leaking(site)).collect()
    }

    #[test]
    fn only_what_keeps_growing_and_costs_much_is_a_leak() {
        let rows = [
            [30, 500, 1, 40],
            [50, 500, 2, 90],
            [70, 500, 3, 60],
            [9, 500, 4, 90],
        ];
        assert_eq!(judge(&rows[..2], None, None), [0; 0]);
        assert_eq!(judge(&rows, None, None), [0]);
        assert_eq!(judge(&rows, Some(0), None), [0; 0]);
    }

    #[test]
    fn many_small_leaks_are_bounded_together() {
        assert_eq!(judge(&[[1; 10], [2; 10], [3; 10]], None, None).len(), 5);
    }

    #[test]
    fn a_failed_allocation_hurries_a_verdict_only_if_that_can_help() {
        assert_eq!(judge(&[[100]], None, Some(40 * MIB)), [0]);
        assert_eq!(judge(&[[100]], None, Some(1000 * MIB)), [0; 0]);
    }
}
