//! Blocks with an atomic count of owners, a destructor and weak references.
//!
//! ```text
//!   a weak reference                      a strong reference
//!   | strong | weak | destructor | seal | the program's bytes ...
//! ```
//!
//! The strong references together hold one weak one, and the last weak one frees the block. Any
//! thread may use a reference that it holds.

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicUsize, fence};

use super::pool::Host;
use super::{Call, is_readable};
use crate::api::Allocator;
use crate::size::ALIGN;
use crate::sys;

pub type Destructor = Option<unsafe extern "C" fn(block: *mut c_void)>;

const IN_USE: usize = 0xa5c3_1e87_52d9_b46f;
const FREED: usize = 0xd16b_7c05_e9a2_483d;

#[repr(C)]
pub struct Header {
    strong: AtomicUsize,
    weak: AtomicUsize,
    destructor: Destructor,
    /// Last, where the heap's links in a free chunk leave it to be found.
    seal: AtomicUsize,
}

const HEADER: usize = size_of::<Header>();
const _: () = assert!(HEADER.is_multiple_of(ALIGN));

impl Header {
    fn address(&self) -> usize {
        std::ptr::from_ref(self).expose_provenance()
    }

    /// It covers the destructor, so a trampled one is never called.
    fn seal_in_use(&self) -> usize {
        let destructor = self.destructor.map_or(0, |function| function as usize);
        IN_USE ^ self.address() ^ destructor.rotate_left(usize::BITS / 2)
    }
}

/// A block whose seal has been checked.
#[derive(Clone, Copy)]
pub struct Counted {
    header: NonNull<Header>,
    call: Call,
}

/// A block with one owner.
pub fn allocate<A: Allocator>(size: usize, destructor: Destructor) -> Option<NonNull<u8>> {
    // A pointer to no bytes would lie outside its block, which would then look leaked.
    let header = A::allocate(size.max(1).saturating_add(HEADER))?.cast::<Header>();
    // SAFETY: the block is this call's, and longer than a header.
    unsafe {
        header.write(Header {
            strong: AtomicUsize::new(1),
            weak: AtomicUsize::new(1),
            destructor,
            seal: AtomicUsize::new(0),
        });
        let fields = header.as_ref();
        fields.seal.store(fields.seal_in_use(), Relaxed);
        Some(header.add(1).cast())
    }
}

/// Whether `pointer` is a strong reference to the block at `block`.
///
/// # Safety
/// The block is in use, and `pointer` is inside it.
pub unsafe fn is_payload(block: usize, pointer: usize) -> bool {
    pointer == block + HEADER && block.is_multiple_of(ALIGN) && {
        // SAFETY: the block reaches beyond these bytes, and any bytes are a valid header.
        let header = unsafe { sys::at::<Header>(block).as_ref() };
        header.seal.load(Relaxed) == header.seal_in_use()
    }
}

impl Counted {
    /// # Safety
    /// If the call's pointer is a strong reference, the caller holds it while it uses the result.
    #[inline]
    pub unsafe fn of_strong<A: Host>(call: Call) -> Self {
        let foreign = "invalid pointer: not a block from kerf_rc_alloc that is in use";
        Self::at::<A>(call.pointer.wrapping_sub(HEADER), call, foreign)
    }

    /// # Safety
    /// If the call's pointer is a weak reference, the caller holds it while it uses the result.
    #[inline]
    pub unsafe fn of_weak<A: Host>(call: Call) -> Self {
        let foreign = "invalid pointer: not a weak reference that is in use";
        Self::at::<A>(call.pointer, call, foreign)
    }

    #[inline]
    fn at<A: Host>(address: usize, call: Call, foreign: &str) -> Self {
        if address == 0 || !is_readable::<A, Header>(address) {
            call.stop(foreign);
        }
        // SAFETY: it is not null.
        let header = unsafe { sys::at(address) };
        let counted = Self { header, call };
        match counted.header().seal.load(Relaxed) {
            seal if seal == counted.header().seal_in_use() => counted,
            seal if seal == FREED ^ address => counted.already_released(),
            _ => call.stop(foreign),
        }
    }

    fn header(&self) -> &Header {
        // SAFETY: it is readable, any bytes are a valid header, and the caller's reference keeps it.
        unsafe { self.header.as_ref() }
    }

    fn payload(self) -> *mut c_void {
        self.header.as_ptr().wrapping_add(1).cast()
    }

    fn already_released(self) -> ! {
        self.call.stop("the count is already zero")
    }

    pub fn count(self) -> usize {
        match self.header().strong.load(Acquire) {
            0 => self.already_released(),
            count => count,
        }
    }

    /// Relaxed, because the caller's own reference already keeps the block.
    #[inline]
    pub fn retain(self) -> *mut c_void {
        if self.header().strong.fetch_add(1, Relaxed) == 0 {
            self.already_released();
        }
        self.payload()
    }

    /// Takes one off a count, and says whether that was the last.
    #[inline]
    fn count_down(self, count: impl FnOnce(&Header) -> &AtomicUsize) -> bool {
        // Each holder's Release pairs with the last holder's fence.
        match count(self.header()).fetch_sub(1, Release) {
            0 => self.already_released(),
            1 => fence(Acquire),
            _ => return false,
        }
        true
    }

    /// # Safety
    /// The caller gives up a strong reference, and `A` made the block.
    #[inline]
    pub unsafe fn release<A: Allocator>(self) {
        if !self.count_down(|header| &header.strong) {
            return;
        }
        // SAFETY: the program vouched for the destructor, and the owners' weak reference is ours.
        unsafe {
            if let Some(destructor) = self.header().destructor {
                destructor(self.payload());
            }
            self.drop_weak::<A>();
        }
    }

    /// A new weak reference, made from a strong one.
    pub fn downgrade(self) -> NonNull<Header> {
        self.count();
        self.header().weak.fetch_add(1, Relaxed);
        self.header
    }

    /// A new strong reference, unless the last one has gone.
    pub fn upgrade(self) -> Option<*mut c_void> {
        let one_more = |count| (count != 0).then(|| count + 1);
        // Acquire pairs with `count_down`, so the new owner sees what earlier ones wrote.
        let outcome = self.header().strong.try_update(Acquire, Relaxed, one_more);
        outcome.ok().map(|_| self.payload())
    }

    /// # Safety
    /// The caller gives up a weak reference, and `A` made the block.
    pub unsafe fn drop_weak<A: Allocator>(self) {
        if !self.count_down(|header| &header.weak) {
            return;
        }
        let header = self.header();
        if header.strong.load(Relaxed) != 0 {
            self.call.stop("the weak count is already zero");
        }
        header.seal.store(FREED ^ header.address(), Relaxed);
        // SAFETY: no reference is left.
        unsafe { A::free(self.header.as_ptr().cast()) };
    }
}
