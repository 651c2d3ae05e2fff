//! When housekeeping runs, why, and how much of it one call may do.

use super::Counter;
use super::tuning::{EXPIRY_EPOCHS, MIN_EPOCH_MS, PURGE_CALL_COST, PURGE_STEP};
use crate::options::Options;

/// A wrapping count of decay passes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Epoch(pub u16);

impl Epoch {
    pub fn has_expired_by(self, now: Self) -> bool {
        now.0.wrapping_sub(self.0) >= EXPIRY_EPOCHS
    }
}

pub fn get_epoch_ms(options: &Options) -> u64 {
    (options.purge_delay_ms.get() as u64 / u64::from(EXPIRY_EPOCHS)).max(MIN_EPOCH_MS)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PurgeCause {
    /// Dirty bytes exceed the limit. Only chunks that repay a system call are purged.
    OverLimit,
    /// The arena has grown past its peak although it has dirty bytes.
    AtPeak,
    /// Memory has been free for `EXPIRY_EPOCHS`.
    Expired,
    /// The program has asked, or the kernel has refused more memory.
    Trim,
}

impl PurgeCause {
    pub fn counter(self) -> Counter {
        match self {
            Self::OverLimit => Counter::PurgedOverLimit,
            Self::AtPeak => Counter::PurgedAtPeak,
            Self::Expired => Counter::PurgedExpired,
            Self::Trim => Counter::PurgedByTrim,
        }
    }
}

/// The housekeeping that a call may still do, in purged bytes or their equivalent in time.
pub struct WorkBudget(usize);

impl WorkBudget {
    pub const UNLIMITED: Self = Self(usize::MAX);

    /// For a call that has itself freed or allocated `own_bytes`, so that purging keeps up with it.
    pub fn for_call(own_bytes: usize) -> Self {
        Self(PURGE_STEP.saturating_add(own_bytes))
    }

    pub fn remaining(&self) -> usize {
        self.0
    }

    pub fn is_exhausted(&self) -> bool {
        self.0 == 0
    }

    /// Charges one operation on `bytes`.
    pub fn charge(&mut self, bytes: usize) {
        self.0 = self.0.saturating_sub(PURGE_CALL_COST + bytes);
    }
}
