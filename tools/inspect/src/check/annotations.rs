//! The blocks and inaccessible ranges that a program's own pools declare by client requests.
//!
//! They have no guard pages, and their contents are the pool's. So a checked call is stopped at the
//! byte, and any other write to a freed block is noticed afterwards, by a checksum.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::hash::BuildHasher;
use std::ops::Range;
use std::slice;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use kerf::tool::ALIGN;
use kerf_records::check::{Act, Kind, Origin, Release};
use rangemap::RangeMap;
use rustc_hash::FxBuildHasher;

use super::ledger::{self, Access, Block, Home, State};
use super::{full_stack, report, variables};
use crate::process;
use crate::stack::StackId;
use crate::sys::{self, Freeze, Mutex, MutexGuard, cpu, interpose, maps};

/// The pool of the blocks from `VALGRIND_MALLOCLIKE_BLOCK`.
pub const NO_POOL: usize = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
struct PoolBlock {
    address: usize,
    size: usize,
    allocated: StackId,
    /// The process that allocated it, which is the one to report its leak.
    pid: u32,
    freed: Option<StackId>,
    /// Of its contents when it was freed.
    checksum: Option<u64>,
}

#[derive(Default)]
struct Pool {
    red_zone_len: usize,
    /// The live ones, by address.
    blocks: BTreeMap<usize, PoolBlock>,
}

pub struct Annotations {
    pools: BTreeMap<usize, Pool>,
    /// Each range with the freed block that it is part of, if any.
    forbidden: RangeMap<usize, Option<PoolBlock>>,
    /// The program's stack pointer at the request that is being served.
    request_sp: usize,
}

static IS_ACTIVE: AtomicBool = AtomicBool::new(false);
static ANNOTATIONS: Mutex<Annotations> = Mutex::new(Annotations {
    pools: BTreeMap::new(),
    forbidden: RangeMap::new(),
    request_sp: 0,
});

pub fn lock() -> &'static dyn Freeze {
    &ANNOTATIONS
}

#[inline(always)]
pub fn is_active() -> bool {
    IS_ACTIVE.load(Relaxed)
}

/// For a request that the program has made with the stack pointer `sp`.
pub fn lock_for_request(sp: usize) -> MutexGuard<'static, Annotations> {
    IS_ACTIVE.store(true, Relaxed);
    let mut annotations = ANNOTATIONS.lock();
    annotations.request_sp = sp - cpu::RED_ZONE_BYTES;
    annotations
}

impl PoolBlock {
    fn get_range(&self) -> Range<usize> {
        self.address..self.address + self.size
    }

    fn to_block(self) -> Block {
        let mut block = Block::new(
            self.address,
            self.size,
            Home::Heap { front: ALIGN },
            Origin::Pool,
            self.allocated,
        );
        if let Some(freed) = self.freed {
            (block.state, block.freed) = (State::Freed, freed);
        }
        block
    }

    /// Covers its first page. `None` if that is unreadable or zeros, as after `MADV_DONTNEED`.
    fn compute_checksum(&self) -> Option<u64> {
        let len = self
            .size
            .min(sys::round_up(self.address + 1, sys::page_size()) - self.address);
        // SAFETY: the bytes are in one page that can be read.
        let bytes = maps::is_readable(sys::round_down(self.address, 8))
            .then(|| unsafe { slice::from_raw_parts(self.address as *const u8, len) })?;
        bytes
            .iter()
            .any(|&byte| byte != 0)
            .then(|| FxBuildHasher.hash_one(bytes))
    }
}

impl Annotations {
    pub fn has_pool(&self, pool: usize) -> bool {
        self.pools.contains_key(&pool)
    }

    pub fn create_pool(&mut self, pool: usize, red_zone_len: usize) {
        self.pools.insert(
            pool,
            Pool {
                red_zone_len,
                ..Pool::default()
            },
        );
    }

    pub fn move_pool(&mut self, old: usize, new: usize) {
        if let Some(pool) = self.pools.remove(&old) {
            self.pools.insert(new, pool);
        }
    }

    pub fn destroy_pool(&mut self, pool: usize, stack: StackId) {
        self.trim_pool(pool, 0..0, stack);
        self.pools.remove(&pool);
    }

    /// Frees the blocks that lie outside `kept`.
    pub fn trim_pool(&mut self, pool: usize, kept: Range<usize>, stack: StackId) {
        let Some(Pool { blocks, .. }) = self.pools.get_mut(&pool) else {
            return;
        };
        let is_outside = |_: &usize, block: &mut PoolBlock| {
            block.get_range().end <= kept.start || kept.end <= block.address
        };
        let outside: Vec<_> = blocks.extract_if(.., is_outside).collect();
        outside
            .into_iter()
            .for_each(|(_, block)| self.mark_freed(block, stack));
    }

    /// Without `red_zone_len`, the pool's applies.
    pub fn allocate(
        &mut self,
        pool: usize,
        range: Range<usize>,
        red_zone_len: Option<usize>,
        stack: StackId,
    ) {
        let pool = self.pools.entry(pool).or_default();
        let block = PoolBlock {
            address: range.start,
            size: range.len(),
            allocated: stack,
            pid: std::process::id(),
            freed: None,
            checksum: None,
        };
        pool.blocks.insert(block.address, block);
        let red_zone_len = red_zone_len.unwrap_or(pool.red_zone_len);
        self.forbid(range.start.saturating_sub(red_zone_len)..range.start);
        self.forbid(range.end..range.end.saturating_add(red_zone_len));
        self.allow(range);
    }

    pub fn free(&mut self, pool: usize, address: usize, stack: StackId) {
        if let Some(block) = self
            .pools
            .get_mut(&pool)
            .and_then(|pool| pool.blocks.remove(&address))
        {
            return self.mark_freed(block, stack);
        }
        let freed = self
            .forbidden
            .get(&address)
            .copied()
            .flatten()
            .map(PoolBlock::to_block);
        let kind = match freed {
            Some(block) if block.address == address => Kind::DoubleFree,
            // Memcheck accepts this request for a block from `malloc`.
            None if ledger::find(address).is_some_and(|block| block.is_live())
                && pool == NO_POOL =>
            {
                return;
            }
            _ => Kind::InvalidFree,
        };
        report::misuse(
            kind,
            address,
            Act::Release(Release::Free, None),
            freed.as_ref(),
            Some(stack),
        );
    }

    pub fn resize(&mut self, address: usize, size: usize, red_zone_len: usize) {
        if let Some(&old) = self
            .pools
            .get(&NO_POOL)
            .and_then(|pool| pool.blocks.get(&address))
        {
            let range = address..address.saturating_add(size);
            self.forbid(range.end..old.get_range().end);
            self.allocate(NO_POOL, range, Some(red_zone_len), old.allocated);
        }
    }

    /// As in Memcheck, this changes no byte's accessibility.
    pub fn move_block(&mut self, pool: usize, old: usize, address: usize, size: usize) {
        if let Some(Pool { blocks, .. }) = self.pools.get_mut(&pool)
            && let Some(block) = blocks.remove(&old)
        {
            blocks.insert(
                address,
                PoolBlock {
                    address,
                    size: size.min(!address),
                    ..block
                },
            );
        }
    }

    /// Nothing tells when a frame ends, so a range on the stack would stay forbidden after it.
    fn can_forbid(&self, range: &Range<usize>) -> bool {
        !range.is_empty() && !variables::is_above_stack_pointer(range.start, self.request_sp)
    }

    /// A freed block within `range` stays known as one.
    pub fn forbid(&mut self, range: Range<usize>) {
        if self.can_forbid(&range) {
            let gaps: Vec<_> = self.forbidden.gaps(&range).collect();
            self.forbidden
                .extend(gaps.into_iter().map(|gap| (gap, None)));
        }
    }

    pub fn allow(&mut self, range: Range<usize>) {
        if !range.is_empty() {
            self.verify_freed(&range);
            self.forbidden.remove(range);
        }
    }

    fn mark_freed(&mut self, mut block: PoolBlock, stack: StackId) {
        if self.can_forbid(&block.get_range()) {
            (block.freed, block.checksum) = (Some(stack), block.compute_checksum());
            self.forbidden.insert(block.get_range(), Some(block));
        }
    }

    /// Reports writes to the freed blocks in `range` of which no part has been made accessible.
    fn verify_freed(&self, range: &Range<usize>) {
        for (part, block) in self.forbidden.overlapping(range) {
            if let Some(block) = block.filter(|block| block.get_range() == *part)
                && block
                    .checksum
                    .zip(block.compute_checksum())
                    .is_some_and(|(old, new)| old != new)
            {
                report::damage(Kind::UseAfterFreeWrite, &block.to_block(), block.address);
            }
        }
    }

    /// The live block that is nearest to `address`, if that is in its red zone or just past it.
    fn find_neighbour(&self, address: usize) -> Option<PoolBlock> {
        const MAX_DISTANCE: usize = 64;
        let neighbours = self.pools.values().flat_map(|pool| {
            let before = pool.blocks.range(..=address).next_back();
            before
                .into_iter()
                .chain(pool.blocks.range(address..).next())
        });
        let get_distance = |block: &PoolBlock| {
            address
                .abs_diff(block.address)
                .min(address.abs_diff(block.get_range().end))
        };
        let nearest = neighbours.map(|(_, &block)| block).min_by_key(get_distance);
        nearest.filter(|block| get_distance(block) <= MAX_DISTANCE)
    }
}

#[inline(always)]
pub fn check_access(function: &str, access: Access, start: usize, len: usize) {
    #[inline(never)]
    fn check(function: &str, access: Access, range: Range<usize>) {
        let annotations = ANNOTATIONS.lock();
        let Some((part, freed)) = annotations.forbidden.overlapping(&range).next() else {
            return;
        };
        let address = part.start.max(range.start);
        let block = freed
            .or_else(|| annotations.find_neighbour(address))
            .map(PoolBlock::to_block);
        let (kind, act) = (
            report::classify_access(access, block.as_ref(), address),
            Act::Call(function.to_owned(), range.len()),
        );
        report::misuse(kind, address, act, block.as_ref(), Some(full_stack()));
    }
    if is_active() {
        process::uninterrupted(|| check(function, access, start..start.saturating_add(len)));
    }
}

/// Drops what is known about memory that has been freed or unmapped.
#[inline(always)]
pub fn forget_range(start: usize, len: usize) {
    #[cold]
    #[inline(never)]
    fn forget(range: Range<usize>) {
        process::uninterrupted(|| ANNOTATIONS.lock().forbidden.remove(range));
    }
    if is_active() && len > 0 {
        forget(start..start.saturating_add(len));
    }
}

/// This process's live blocks in address order. Of nested ones, only the innermost is listed.
pub fn list_own_blocks() -> Vec<Block> {
    let (annotations, pid) = (ANNOTATIONS.lock(), std::process::id());
    let all = annotations
        .pools
        .values()
        .flat_map(|pool| pool.blocks.values());
    let mut blocks: Vec<_> = all
        .filter(|block| block.pid == pid && block.size > 0)
        .map(|block| block.to_block())
        .collect();
    blocks.sort_unstable_by_key(|block| (block.address, Reverse(block.size)));
    let next_addresses = blocks
        .iter()
        .skip(1)
        .map(|block| block.address)
        .chain([usize::MAX]);
    let innermost = blocks
        .iter()
        .zip(next_addresses)
        .filter(|(block, next)| block.address + block.size <= *next);
    innermost.map(|(&block, _)| block).collect()
}

/// For the end of the process.
pub fn verify_all() {
    if is_active() {
        process::uninterrupted(|| ANNOTATIONS.lock().verify_freed(&(0..usize::MAX)));
    }
}

interpose! {
    original;

    fn munmap(start: *mut c_void, len: usize) -> c_int {
        if start.addr() != usize::MAX {
            forget_range(start.addr(), len);
        }
        original(start, len)
    }
}
