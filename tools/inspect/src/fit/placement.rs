//! A policy's view of the heap's free chunks, and what its searches have cost.

use kerf::tool::Index;
use kerf_records::fit::Policy;

use super::search::Holes;
use crate::sys::Mutex;

pub struct Placement {
    holes: Holes,
    /// The address and room of the free chunk at the end of the heap.
    top: Option<(usize, usize)>,
    pub peak_heap: usize,
    pub searches: u64,
    pub examined: u64,
}

/// Locked inside the arena's lock or the meter's, so never across a fork.
pub struct Searcher(pub Mutex<Placement>);

impl Searcher {
    pub const fn new(policy: Policy) -> Self {
        Self(Mutex::new(Placement {
            holes: Holes::new(policy),
            top: None,
            peak_heap: 0,
            searches: 0,
            examined: 0,
        }))
    }
}

// SAFETY: the holes are only ever chunks that are listed, and their rooms are checked.
unsafe impl Index for Searcher {
    fn insert(&self, chunk: usize, block_size: usize, is_top: bool, mapped_bytes: usize) {
        let placement = &mut *self.0.lock();
        if is_top {
            placement.top = Some((chunk, block_size));
            placement.peak_heap = placement
                .peak_heap
                .max(mapped_bytes.saturating_sub(block_size));
        } else {
            placement.holes.insert(chunk, block_size);
        }
    }

    fn remove(&self, chunk: usize, block_size: usize) {
        let placement = &mut *self.0.lock();
        if placement.top.take_if(|top| top.0 == chunk).is_none() {
            placement.holes.remove(chunk, block_size);
        }
    }

    fn choose(&self, room: usize) -> Option<usize> {
        let placement = &mut *self.0.lock();
        let search = placement.holes.search(room);
        // Otherwise the heap grows and repeats the search, which counts once.
        if search.found.is_some() || placement.top.is_some_and(|(_, size)| size >= room) {
            placement.searches += 1;
            placement.examined += search.examined as u64;
        }
        search.found
    }
}

#[cfg(test)]
mod tests {
    use std::ptr::NonNull;
    use std::slice;

    use kerf::tool::{ALIGN, PlainHeap, State, Tier};

    use super::*;

    struct Held {
        block: NonNull<u8>,
        size: usize,
        filling: u8,
    }

    impl Held {
        fn bytes(&mut self) -> &mut [u8] {
            // SAFETY: the block is the test's, and has so many bytes.
            unsafe { slice::from_raw_parts_mut(self.block.as_ptr(), self.size) }
        }

        fn assert_intact(&mut self) {
            let expected = vec![self.filling; self.size];
            assert!(self.bytes() == expected, "a block's bytes have changed");
        }
    }

    /// Mostly small, with a few that are mapped or too large for an extent.
    fn any_size(random: &mut fastrand::Rng) -> usize {
        let octaves = if random.u8(..20) == 0 { 20 } else { 14 };
        let most = 1 << random.usize(..octaves);
        random.usize(..most)
    }

    /// A walk must find just the test's blocks in use, and just the policy's chunks free.
    fn audit(heap: &'static PlainHeap<Searcher>, held: &[Held]) {
        let (mut used, mut free) = (Vec::new(), Vec::new());
        // SAFETY: the heap is not used during the walk.
        unsafe { heap.freeze() }.walk(|entry| match (entry.state, entry.tier) {
            (_, Tier::Run) => panic!("a run at {:#x}", entry.address),
            (State::Used, _) => used.push(entry.address),
            (_, Tier::Chunk) => free.push((entry.address, entry.room)),
            _ => {}
        });
        let mut blocks: Vec<_> = held.iter().map(|it| it.block.addr().get()).collect();
        blocks.sort_unstable();
        assert_eq!(used, blocks);
        let placement = heap.index().0.lock();
        let mut listed: Vec<_> = placement.holes.all().chain(placement.top).collect();
        listed.sort_unstable();
        assert_eq!(listed, free);
    }

    fn add_one(heap: &'static PlainHeap<Searcher>, random: &mut fastrand::Rng) -> Held {
        let (size, zeroed) = (any_size(random), random.bool());
        let align = ALIGN << random.usize(..40).saturating_sub(30);
        let block = heap.allocate(size, align, zeroed).unwrap();
        assert!(block.addr().get().is_multiple_of(align));
        let mut new = Held {
            block,
            size,
            filling: 0,
        };
        if zeroed {
            new.assert_intact();
        }
        new
    }

    /// Frees a block, or returns what has become of it.
    fn change(
        heap: &'static PlainHeap<Searcher>,
        mut old: Held,
        random: &mut fastrand::Rng,
    ) -> Option<Held> {
        old.assert_intact();
        // SAFETY: the block is the test's, and only the result is used afterwards.
        let (block, size) = unsafe {
            match random.u8(..6) {
                0 => (heap.relocate(old.block), old.size),
                1 | 2 => {
                    let size = match random.bool() {
                        true => any_size(random),
                        false => old.size + random.usize(..2000),
                    };
                    (heap.reallocate(old.block, size).unwrap(), size)
                }
                _ => {
                    heap.free(old.block);
                    return None;
                }
            }
        };
        (old.block, old.size) = (block, old.size.min(size));
        old.assert_intact();
        Some(Held { size, ..old })
    }

    #[test]
    fn every_policy_keeps_blocks_intact_and_knows_every_free_chunk() {
        for (policy, seed) in Policy::ALL.into_iter().cycle().zip(0..10) {
            println!("{policy:?}, seed {seed}");
            let random = &mut fastrand::Rng::with_seed(seed);
            let (heap, mut held) = (
                PlainHeap::create_isolated(Searcher::new(policy)),
                Vec::new(),
            );
            for step in 0..4000 {
                // The heap grows and drains by turns, so that extents come and go.
                let percent_new = if step / 1000 % 2 == 0 { 55 } else { 10 };
                let block = if held.is_empty() || random.u8(..100) < percent_new {
                    Some(add_one(heap, random))
                } else {
                    let old = held.swap_remove(random.usize(..held.len()));
                    change(heap, old, random)
                };
                if let Some(mut block) = block {
                    let filling = random.u8(1..);
                    block.filling = filling;
                    block.bytes().fill(filling);
                    held.push(block);
                }
                if random.u8(..100) == 0 {
                    heap.trim();
                }
                if step % 16 == 0 {
                    audit(heap, &held);
                }
            }
            assert!(heap.index().0.lock().examined > 0);
        }
    }
}
