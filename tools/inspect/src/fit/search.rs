//! The five policies, each a search along a list of holes in its own order.
//!
//! The free end of the newest extent is the *top*. As in dlmalloc it is no hole, and is used only
//! when none fits.

use kerf::tool::ALIGN;
use kerf_records::fit::Policy;

use super::tree::Tree;

const ADDRESS_BITS: u32 = 48;

pub struct Holes {
    policy: Policy,
    tree: Tree,
    /// Where the next fit starts to look.
    rover: usize,
}

/// What a search found, and how many holes it had to look at.
#[derive(Debug, PartialEq)]
pub struct Search {
    pub found: Option<usize>,
    pub examined: usize,
}

fn address_in(key: u64) -> usize {
    (key % (1 << ADDRESS_BITS)) as usize
}

impl Holes {
    pub const fn new(policy: Policy) -> Self {
        Self {
            policy,
            tree: Tree::new(),
            rover: 0,
        }
    }

    /// Holes are in groups, and in address order within each.
    fn key(&self, address: usize, room: usize) -> u64 {
        let group = match self.policy {
            Policy::First | Policy::Next | Policy::Worst => 0,
            Policy::Best => (room / ALIGN).min(u16::MAX.into()) as u64,
            Policy::Segregated => room.ilog2().into(),
        };
        group << ADDRESS_BITS | address as u64
    }

    pub fn insert(&mut self, address: usize, room: usize) {
        if (address..address + room).contains(&self.rover) {
            self.rover = address;
        }
        self.tree.insert(self.key(address, room), room);
    }

    pub fn remove(&mut self, address: usize, room: usize) {
        self.tree.remove(self.key(address, room));
    }

    /// Each hole's address and room.
    #[cfg(test)]
    pub fn all(&self) -> impl Iterator<Item = (usize, usize)> {
        let entries = self.tree.entries().into_iter();
        entries.map(|(key, room)| (address_in(key), room))
    }

    pub fn search(&mut self, room: usize) -> Search {
        let (tree, all) = (&self.tree, self.tree.len());
        let walk_from = |start| {
            let found = tree.first_fit(start, room);
            let end = found.map_or(all, |key| tree.rank(key) + 1);
            (found, end - tree.rank(start))
        };
        let (key, examined) = match self.policy {
            Policy::First | Policy::Segregated => walk_from(self.key(0, room)),
            Policy::Next => match walk_from(self.rover as u64) {
                (None, to_the_end) => {
                    let (found, from_the_start) = walk_from(0);
                    (found, all.min(to_the_end + from_the_start))
                }
                found => found,
            },
            Policy::Best => (tree.first_fit(self.key(0, room), room), all),
            Policy::Worst => (tree.first_fit(0, tree.largest().max(room)), all),
        };
        let found = key.map(address_in);
        self.rover = found.map_or(self.rover, |address| address + room);
        Search { found, examined }
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::*;

    /// Each definition, on a plain list of addresses and rooms.
    fn walk(policy: Policy, holes: &[(usize, usize)], rover: usize, room: usize) -> Search {
        let mut list = holes.to_vec();
        list.sort();
        match policy {
            Policy::First => {}
            Policy::Next => list.sort_by_key(|hole| hole.0 < rover),
            Policy::Best => list.sort_by_key(|hole| hole.1),
            Policy::Worst => list.sort_by_key(|hole| Reverse(hole.1)),
            Policy::Segregated => {
                list.retain(|hole| hole.1.ilog2() >= room.ilog2());
                list.sort_by_key(|hole| hole.1.ilog2());
            }
        }
        let index = list.iter().position(|hole| hole.1 >= room);
        let stop = index.filter(|_| !matches!(policy, Policy::Best | Policy::Worst));
        Search {
            found: index.map(|index| list[index].0),
            examined: stop.map_or(list.len(), |index| index + 1),
        }
    }

    #[test]
    fn every_search_finds_and_counts_what_a_walk_along_a_list_does() {
        const SPACING: usize = 1 << 13;
        for policy in Policy::ALL {
            let mut random = fastrand::Rng::with_seed(7);
            let (mut holes, mut list) = (Holes::new(policy), Vec::<(usize, usize)>::new());
            for step in 0..6000 {
                let address = SPACING * random.usize(1..if step < 3000 { 12 } else { 400 });
                let [room, wanted] = [(); 2].map(|()| ALIGN * random.usize(3..300));
                if let Some(index) = list.iter().position(|hole| hole.0 == address) {
                    holes.remove(address, list.swap_remove(index).1);
                } else {
                    holes.insert(address, room);
                    list.push((address, room));
                }
                let expected = walk(policy, &list, holes.rover, wanted);
                assert_eq!(holes.search(wanted), expected, "{policy:?}, step {step}");
            }
        }
    }
}
