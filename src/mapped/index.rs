//! The mapped blocks, in address order: a skip list, so that a pointer is checked before it is read.
//!
//! `fork` does not hold its lock. Nodes are linked from the lowest level up and unlinked from the
//! highest down, so the list is valid after each store, and a child can use it as it finds it.

use std::cell::Cell;
use std::ptr::{self, NonNull};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Relaxed, Release};

use super::Mapping;
use crate::sys::GOLDEN_RATIO;

/// Each level has a quarter of the nodes below it, which suits the 65,536 that glibc allows.
const LEVEL_COUNT: usize = 8;

type Tower = [AtomicPtr<Node>; LEVEL_COUNT];

pub struct Node {
    pub mapping: Cell<Mapping>,
    next: Tower,
}

/// All zeros is an empty one.
pub struct MappingIndex {
    head: Tower,
    /// Linked through their lowest level.
    unused: AtomicPtr<Node>,
}

fn load(link: &AtomicPtr<Node>) -> Option<&'static Node> {
    // SAFETY: nodes are never freed.
    unsafe { link.load(Relaxed).as_ref() }
}

/// Release keeps the stores in the order that a forked child relies on.
fn store(link: &AtomicPtr<Node>, node: Option<&Node>) {
    link.store(
        node.map_or(ptr::null_mut(), |node| NonNull::from(node).as_ptr()),
        Release,
    );
}

impl MappingIndex {
    /// At each level, the link to the first mapping whose block is at or after `address`.
    fn find_links(&self, address: usize) -> [&AtomicPtr<Node>; LEVEL_COUNT] {
        let (mut tower, mut links) = (&self.head, self.head.each_ref());
        for level in (0..LEVEL_COUNT).rev() {
            while let Some(node) =
                load(&tower[level]).filter(|node| node.mapping.get().block < address)
            {
                tower = &node.next;
            }
            links[level] = &tower[level];
        }
        links
    }

    /// The mappings whose blocks are at or after `address`.
    pub fn iter_from(&self, address: usize) -> impl Iterator<Item = Mapping> + use<> {
        Self::iter_nodes(load(self.find_links(address)[0]))
    }

    /// The last mappings of the nodes that are unused.
    pub fn iter_unused(&self) -> impl Iterator<Item = Mapping> + use<> {
        Self::iter_nodes(load(&self.unused))
    }

    fn iter_nodes(first: Option<&'static Node>) -> impl Iterator<Item = Mapping> {
        std::iter::successors(first, |node| load(&node.next[0])).map(|node| node.mapping.get())
    }

    pub fn insert(&mut self, node: &'static Node, mapping: Mapping) {
        node.mapping.set(mapping);
        let hash = (ptr::from_ref(node).addr() as u64).wrapping_mul(GOLDEN_RATIO);
        let height = 1 + hash.leading_zeros() as usize / 2;
        for (link, next) in self
            .find_links(mapping.block)
            .into_iter()
            .zip(&node.next)
            .take(height)
        {
            store(next, load(link));
            store(link, Some(node));
        }
    }

    /// Unlinks the node of the block at `address`, which is then the caller's.
    pub fn remove(&mut self, address: usize) -> Option<&'static Node> {
        let links = self.find_links(address);
        let node = load(links[0]).filter(|node| node.mapping.get().block == address)?;
        for level in (0..LEVEL_COUNT).rev() {
            if ptr::eq(links[level].load(Relaxed), node) {
                store(links[level], load(&node.next[level]));
            }
        }
        Some(node)
    }

    pub fn take_unused(&mut self) -> Option<&'static Node> {
        load(&self.unused).inspect(|node| store(&self.unused, load(&node.next[0])))
    }

    pub fn recycle(&mut self, node: &'static Node) {
        store(&node.next[0], load(&self.unused));
        store(&self.unused, Some(node));
    }
}
