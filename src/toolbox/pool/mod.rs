//! Pools: many objects that are freed together. One thread uses a pool at a time.

mod blocks;
mod bump;
mod host;
mod slabs;

use std::alloc::Layout;
use std::ptr::NonNull;

use super::{Call, is_readable};
use crate::size::{ALIGN, MAX_REQUEST, WORD};
use crate::sys::{self, errno};
pub use blocks::Blocks;
use bump::{Segments, Window};
pub use host::{Host, Objects};
use slabs::Slabs;

const SEAL: usize = 0xc7e1_59b3_2d84_f60b;

#[repr(C)]
pub struct Pool<A: Host> {
    seal: usize,
    /// What a fixed-size pool's objects are like, or else empty. `None` would hold a stale word.
    object: Layout,
    /// Empty unless the store is [`Store::Bump`]. It lies past the links that the heap writes into
    /// a free chunk, so that a destroyed pool's stays empty.
    window: Window,
    store: Store<A>,
}

enum Store<A: Host> {
    Bump(Segments<A>),
    Fixed(Slabs<A>),
    Watched(A::Objects),
}

fn fixed(object: Layout) -> Option<Layout> {
    (object.size() != 0).then_some(object)
}

/// An empty object takes a byte, so that each has its own address.
fn layout(size: usize, align: usize) -> Option<Layout> {
    match Layout::from_size_align(size.max(1), align) {
        Ok(layout) if size | align <= MAX_REQUEST => Some(layout),
        _ if align.is_power_of_two() => errno::fail(libc::ENOMEM),
        _ => errno::fail(libc::EINVAL),
    }
}

impl<A: Host> Pool<A> {
    pub fn create() -> Option<NonNull<Self>> {
        Self::create_for(None)
    }

    pub fn create_fixed(size: usize, align: usize) -> Option<NonNull<Self>> {
        Self::create_for(Some(layout(size, align)?))
    }

    fn create_for(object: Option<Layout>) -> Option<NonNull<Self>> {
        // Where `src/exports/inline.h` expects it.
        const { assert!(std::mem::offset_of!(Self, window) == 3 * WORD) };
        let place = A::allocate(size_of::<Self>())?.cast::<Self>();
        // Field by field: a whole value would bring stale words of the stack with it, in the bytes
        // that a variant leaves unused, and those would hide leaks from the checker.
        // SAFETY: the block is this call's, and has a pool's size.
        unsafe {
            let pool = place.as_ptr();
            (&raw mut (*pool).seal).write(SEAL ^ place.addr().get());
            (&raw mut (*pool).object).write(object.unwrap_or(Layout::new::<()>()));
            (&raw mut (*pool).window).write(Window::EMPTY);
            let store = &raw mut (*pool).store;
            match (A::objects(), object) {
                (Some(objects), _) => store.write(Store::Watched(objects)),
                (None, Some(object)) => store.write(Store::Fixed(Slabs::new(object))),
                (None, None) => store.write(Store::Bump(Segments::new())),
            }
        }
        Some(place)
    }

    /// Stops the program unless the call's pointer is a pool.
    ///
    /// # Safety
    /// If it is one, `A` made it and nothing else is using it.
    #[inline]
    pub unsafe fn of<'a>(call: Call) -> &'a mut Self {
        let address = call.pointer;
        // SAFETY: the seal is read only where it can be, and only a pool has it.
        unsafe {
            if address == 0
                || !is_readable::<A, Self>(address)
                || (*sys::at::<Self>(address).as_ptr()).seal != SEAL ^ address
            {
                call.stop("invalid pointer: not a pool, or one that has been destroyed");
            }
            sys::at(address).as_mut()
        }
    }

    #[inline]
    pub fn allocate(&mut self, size: usize, align: usize) -> Option<NonNull<u8>> {
        let wanted = layout(size, align)?;
        if fixed(self.object).is_some_and(|object| size > object.size() || align > object.align()) {
            return errno::fail(libc::EINVAL);
        }
        match &mut self.store {
            Store::Bump(segments) => segments.allocate(&mut self.window, wanted),
            Store::Fixed(slabs) => slabs.allocate(),
            Store::Watched(watched) => watched.allocate(fixed(self.object).unwrap_or(wanted)),
        }
    }

    /// The alignment of a block that asks for none.
    #[inline]
    pub fn usual_align(&self) -> usize {
        fixed(self.object).map_or(ALIGN, |object| object.align())
    }

    /// Frees the call's pointer, and stops the program if that is no object of this pool's.
    #[inline]
    pub fn free(&mut self, object: Call) {
        let outcome = match &mut self.store {
            Store::Fixed(slabs) => slabs.free(object.pointer),
            Store::Watched(watched) if fixed(self.object).is_some() => watched.free(object.pointer),
            _ => Err("only a fixed-size pool frees single objects"),
        };
        outcome.unwrap_or_else(|fault| object.stop(fault));
    }

    pub fn reset(&mut self) {
        match &mut self.store {
            Store::Bump(segments) => self.window = segments.reset(),
            Store::Fixed(slabs) => slabs.reset(),
            Store::Watched(watched) => watched.reset(),
        }
    }

    /// # Safety
    /// As for [`Self::of`], and the pool is finished with.
    pub unsafe fn destroy(call: Call) {
        // SAFETY: by the caller's contract. The writes are for a later misuse to find.
        unsafe {
            let pool = std::ptr::from_mut(Self::of(call));
            pool.drop_in_place();
            (&raw mut (*pool).window).write_volatile(Window::EMPTY);
            (&raw mut (*pool).seal).write_volatile(0);
            A::free(pool.cast());
        }
    }
}
