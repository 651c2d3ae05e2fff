//! Which blocks are worth the tens of microseconds that each exactly checked access takes.
//!
//! There is a separate budget for each degree of novelty. So a loop that allocates can use up only
//! the routine budget, and a block from code that runs later is still watched.

use std::hash::{BuildHasher, Hash};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use kerf::tool::ALIGN;
use rustc_hash::FxBuildHasher;

use crate::check::ledger::Block;
use crate::check::settings;

/// A call site is two frames, so that each caller of `xmalloc` or `strdup` is one.
const SITE_FRAMES: usize = 2;
const BLOCKS_PER_SITE: u8 = 2;
const BLOCKS_PER_STACK: u8 = 2;
/// A program has many call sites, and its bugs most often show on a site's first run. So their budget
/// is the largest, and no block may take much of it.
const NEW_SITE_WEIGHT: u32 = 5;
const MAX_NEW_SITE_STEPS: usize = 96;
/// One busy block must not use up the routine budget.
const MAX_ROUTINE_STEPS: usize = 1024;

#[derive(Clone, Copy, Hash)]
pub enum Budget {
    Routine,
    /// The first block of its size from its stack.
    NewSize,
    NewStack,
    NewSite,
    /// A new site's block after `MAX_NEW_SITE_STEPS`.
    LargeBlock,
    /// A freed block that has been used.
    Freed,
}

static SPENT: [AtomicU32; Budget::ALL.len()] = [const { AtomicU32::new(0) }; _];
/// Blocks for each hash of a site, a stack or a size. A collision only makes a block routine.
static BLOCK_COUNTS: [AtomicU8; 1 << 15] = [const { AtomicU8::new(0) }; _];
static SKIPPED_COUNT: AtomicU64 = AtomicU64::new(0);

impl Budget {
    pub const ALL: [Self; 6] = [
        Self::Routine,
        Self::NewSize,
        Self::NewStack,
        Self::NewSite,
        Self::LargeBlock,
        Self::Freed,
    ];

    /// Counts a new block, and chooses the budget that it is charged to.
    pub fn classify(block: &Block) -> Self {
        let frames = block.allocated.frames();
        let site = &frames[..frames.len().min(SITE_FRAMES)];
        // Without padding, the guard itself catches every access past the end.
        let has_padding = !block.size.is_multiple_of(ALIGN);
        let is_new_site = Self::NewSite.count_block((site, has_padding)) < BLOCKS_PER_SITE;
        let is_new_stack =
            has_padding && Self::NewStack.count_block(block.allocated) < BLOCKS_PER_STACK;
        let is_new_size =
            has_padding && Self::NewSize.count_block((block.allocated, block.size)) == 0;
        let matches = [
            (is_new_site, Self::NewSite),
            (is_new_stack, Self::NewStack),
            (is_new_size, Self::NewSize),
        ];
        let found = matches
            .into_iter()
            .find(|&(is_new, budget)| is_new && !budget.is_exhausted());
        found.map_or(Self::Routine, |(_, budget)| budget)
    }

    /// Returns how many blocks had `key` before.
    fn count_block(self, key: impl Hash) -> u8 {
        let count =
            &BLOCK_COUNTS[FxBuildHasher.hash_one((self, key)) as usize % BLOCK_COUNTS.len()];
        count.swap(count.load(Relaxed).saturating_add(1), Relaxed)
    }

    fn is_exhausted(self) -> bool {
        let weight = if matches!(self, Self::NewSite) {
            NEW_SITE_WEIGHT
        } else {
            1
        };
        SPENT[self as usize].load(Relaxed) / weight >= settings().exact_steps
    }

    fn try_spend(self) -> bool {
        if self.is_exhausted() {
            return false;
        }
        SPENT[self as usize].fetch_add(1, Relaxed);
        true
    }

    /// Pays for a step on a block of `size` bytes that has had `step_count` of them. A block keeps
    /// its novelty for a few passes over its bytes.
    pub fn try_charge(self, size: usize, step_count: usize) -> bool {
        let is_novel = step_count < 64 + 3 * size;
        let is_paid = match self {
            Self::NewSite => {
                step_count < MAX_NEW_SITE_STEPS && self.try_spend()
                    || is_novel && Self::LargeBlock.try_spend()
            }
            Self::Routine => false,
            _ => is_novel && self.try_spend(),
        };
        let is_paid = is_paid || step_count < MAX_ROUTINE_STEPS && Self::Routine.try_spend();
        if !is_paid {
            SKIPPED_COUNT.fetch_add(1, Relaxed);
        }
        is_paid
    }
}

/// How many blocks were refused a step since the last call.
pub fn take_skipped_count() -> u64 {
    SKIPPED_COUNT.swap(0, Relaxed)
}
