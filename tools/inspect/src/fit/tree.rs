//! An ordered list of holes that can say, in logarithmic time, what a walk along it would find and
//! how far the walk would go.
//!
//! It is a treap in which each node knows the size and the largest hole of its subtree. The nodes
//! are in a mapping of their own, because an arena is locked whenever they change.

use std::slice;

use crate::sys;

const FIRST_MAPPING: usize = 64 << 10;

/// Node 0 stays all zeros, and stands for an empty subtree.
type Link = u32;
const EMPTY: Link = 0;

#[derive(Clone, Copy)]
struct Node {
    key: u64,
    room: u32,
    largest: u32,
    count: u32,
    /// The lesser keys and the greater. The first also links unused nodes.
    children: [Link; 2],
}

pub struct Tree {
    root: Link,
    unused: Link,
    /// Nodes above this have never been used.
    highest: Link,
    mapping: usize,
    mapping_len: usize,
}

/// Scatters keys that are regularly spaced, as addresses are.
fn priority(key: u64) -> u64 {
    let mixed = key.wrapping_mul(0x9e37_79b9_7f4a_7c15);
    (mixed ^ mixed >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93)
}

impl Tree {
    pub const fn new() -> Self {
        Self {
            root: EMPTY,
            unused: EMPTY,
            highest: EMPTY,
            mapping: align_of::<Node>(),
            mapping_len: 0,
        }
    }

    fn nodes(&self) -> &[Node] {
        // SAFETY: the mapping is this tree's, and zeros are a node.
        unsafe { slice::from_raw_parts(sys::at(self.mapping).as_ptr(), self.capacity()) }
    }

    fn node_mut(&mut self, link: Link) -> &mut Node {
        // SAFETY: as in `nodes`.
        let all =
            unsafe { slice::from_raw_parts_mut(sys::at(self.mapping).as_ptr(), self.capacity()) };
        &mut all[link as usize]
    }

    fn capacity(&self) -> usize {
        self.mapping_len / size_of::<Node>()
    }

    fn node(&self, link: Link) -> Option<Node> {
        (link != EMPTY).then(|| self.nodes()[link as usize])
    }

    fn new_node(&mut self) -> Option<Link> {
        if let Some(node) = self.node(self.unused) {
            return Some(std::mem::replace(&mut self.unused, node.children[0]));
        }
        let link = self.highest.checked_add(1)?;
        if link as usize >= self.capacity() {
            let len = FIRST_MAPPING.max(2 * self.mapping_len);
            self.mapping = match self.mapping_len {
                0 => sys::map(len),
                // SAFETY: the mapping is this tree's, and no reference into it lives.
                old_len => unsafe { sys::remap(self.mapping, old_len, len) },
            }?;
            self.mapping_len = len;
        }
        self.highest = link;
        Some(link)
    }

    /// Gives a node these children, and returns it.
    fn adopt(&mut self, link: Link, children: [Link; 2]) -> Link {
        let [less, more] = children.map(|child| self.nodes()[child as usize]);
        let node = self.node_mut(link);
        node.children = children;
        node.count = 1 + less.count + more.count;
        node.largest = node.room.max(less.largest).max(more.largest);
        link
    }

    /// The keys below `key`, and the others.
    fn split(&mut self, link: Link, key: u64) -> [Link; 2] {
        let Some(node) = self.node(link) else {
            return [EMPTY; 2];
        };
        let [less, more] = node.children;
        if node.key < key {
            let [below, rest] = self.split(more, key);
            [self.adopt(link, [less, below]), rest]
        } else {
            let [below, rest] = self.split(less, key);
            [below, self.adopt(link, [rest, more])]
        }
    }

    fn join(&mut self, [low, high]: [Link; 2]) -> Link {
        let (Some(first), Some(second)) = (self.node(low), self.node(high)) else {
            return low.max(high);
        };
        if priority(first.key) > priority(second.key) {
            let joined = self.join([first.children[1], high]);
            self.adopt(low, [first.children[0], joined])
        } else {
            let joined = self.join([low, second.children[0]]);
            self.adopt(high, [joined, second.children[1]])
        }
    }

    /// Goes down to the subtree whose root `key` is or should be, and replaces it.
    fn edit(
        &mut self,
        link: Link,
        key: u64,
        replace: impl FnOnce(&mut Self, Link) -> Link,
    ) -> Link {
        let is_above = |node: &Node| priority(node.key) > priority(key);
        let Some(mut node) = self.node(link).filter(is_above) else {
            return replace(self, link);
        };
        let child = &mut node.children[usize::from(node.key < key)];
        *child = self.edit(*child, key, replace);
        self.adopt(link, node.children)
    }

    /// With no memory for a node the hole is left out, and is unused until it merges with another.
    pub fn insert(&mut self, key: u64, room: usize) {
        let Some(new) = self.new_node() else { return };
        let node = self.node_mut(new);
        (node.key, node.room) = (key, room as u32);
        self.root = self.edit(self.root, key, |tree, subtree| {
            let children = tree.split(subtree, key);
            tree.adopt(new, children)
        });
    }

    pub fn remove(&mut self, key: u64) {
        self.root = self.edit(self.root, key, |tree, link| {
            let Some(node) = tree.node(link).filter(|node| node.key == key) else {
                return link;
            };
            tree.node_mut(link).children[0] = std::mem::replace(&mut tree.unused, link);
            tree.join(node.children)
        });
    }

    fn count(&self, link: Link) -> usize {
        self.node(link).map_or(0, |node| node.count as usize)
    }

    pub fn len(&self) -> usize {
        self.count(self.root)
    }

    pub fn largest(&self) -> usize {
        self.node(self.root).map_or(0, |node| node.largest as usize)
    }

    /// How many keys are below `key`.
    pub fn rank(&self, key: u64) -> usize {
        let (mut link, mut rank) = (self.root, 0);
        while let Some(node) = self.node(link) {
            rank += usize::from(node.key < key) * (1 + self.count(node.children[0]));
            link = node.children[usize::from(node.key < key)];
        }
        rank
    }

    /// The first key, from `from` on, of a hole with this room.
    pub fn first_fit(&self, from: u64, room: usize) -> Option<u64> {
        self.first_fit_in(self.root, from, room)
    }

    /// Every key and its room, in no order.
    #[cfg(test)]
    pub fn entries(&self) -> Vec<(u64, usize)> {
        let (mut entries, mut unseen) = (Vec::new(), vec![self.root]);
        while let Some(link) = unseen.pop() {
            if let Some(node) = self.node(link) {
                entries.push((node.key, node.room as usize));
                unseen.extend(node.children);
            }
        }
        entries
    }

    fn first_fit_in(&self, link: Link, from: u64, room: usize) -> Option<u64> {
        let node = self
            .node(link)
            .filter(|node| node.largest as usize >= room)?;
        let [less, more] = node.children;
        let itself = (node.room as usize >= room).then_some(node.key);
        let up_to_here = (node.key >= from).then(|| self.first_fit_in(less, from, room).or(itself));
        (up_to_here.flatten()).or_else(|| self.first_fit_in(more, from, room))
    }
}
