//! An intrusive doubly linked list.

use std::cell::Cell;

/// A handle to a node with two links. It is in at most one list at a time.
pub trait Linked: Copy + PartialEq {
    fn next(self) -> Option<Self>;
    fn previous(self) -> Option<Self>;
    fn set_next(self, next: Option<Self>);
    fn set_previous(self, previous: Option<Self>);
}

/// Links in metadata, which a program cannot overwrite and which so need no encoding.
pub struct Links<T> {
    next: Cell<Option<T>>,
    previous: Cell<Option<T>>,
}

impl<T> Links<T> {
    pub const fn new() -> Self {
        Self {
            next: Cell::new(None),
            previous: Cell::new(None),
        }
    }
}

pub trait HasLinks: Copy + PartialEq {
    fn links(&self) -> &Links<Self>;
}

impl<T: HasLinks> Linked for T {
    fn next(self) -> Option<Self> {
        self.links().next.get()
    }

    fn previous(self) -> Option<Self> {
        self.links().previous.get()
    }

    fn set_next(self, next: Option<Self>) {
        self.links().next.set(next);
    }

    fn set_previous(self, previous: Option<Self>) {
        self.links().previous.set(previous);
    }
}

/// One word, because each arena has a thousand. The front item's `previous` link is the back item.
pub struct List<T> {
    front: Option<T>,
}

impl<T: Linked> List<T> {
    pub const EMPTY: Self = Self { front: None };

    #[inline]
    pub fn front(&self) -> Option<T> {
        self.front
    }

    #[inline]
    pub fn back(&self) -> Option<T> {
        self.front?.previous()
    }

    #[inline]
    pub fn push_back(&mut self, item: T) {
        let Some(back) = self.back() else {
            return self.push_front(item);
        };
        back.set_next(Some(item));
        item.set_previous(Some(back));
        item.set_next(None);
        self.front.inspect(|front| front.set_previous(Some(item)));
    }

    #[inline]
    pub fn push_front(&mut self, item: T) {
        item.set_previous(self.back().or(Some(item)));
        item.set_next(self.front);
        if let Some(next) = self.front.replace(item) {
            next.set_previous(Some(item));
        }
    }

    /// `item` must be in this list.
    #[inline]
    pub fn remove(&mut self, item: T) {
        let (previous, next) = (item.previous(), item.next());
        if self.front == Some(item) {
            self.front = next;
        } else if let Some(previous) = previous {
            previous.set_next(next);
        }
        if let Some(successor) = next.or(self.front) {
            successor.set_previous(previous);
        }
    }

    pub fn pop_front(&mut self) -> Option<T> {
        self.front.inspect(|&item| self.remove(item))
    }

    /// Moves the front item to the back, and returns it.
    pub fn rotate(&mut self) -> Option<T> {
        self.pop_front().inspect(|&item| self.push_back(item))
    }

    /// The items from the front.
    pub fn iter(&self) -> impl Iterator<Item = T> + use<T> {
        let mut cursor = (self.front, None::<T>);
        // Lazy, so that stopping at an item does not read its link.
        std::iter::from_fn(move || {
            cursor = (None, cursor.0.or_else(|| cursor.1?.next()));
            cursor.1
        })
    }
}
