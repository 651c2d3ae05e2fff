//! A second way into a heap, without caches and slabs: every block that is not mapped is a chunk of
//! the first arena, and the [`PlainHeap`]'s index chooses which.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, Ordering::Acquire, Ordering::Release};

use super::allocate::{Request, serve_outlined};
use super::{Caller, Frozen, Heap};
use crate::arena::{Call, Live};
use crate::cache::{Placeholder, Thread};
use crate::pages::copy_contents;
use crate::policy::resizing::get_reserved_size;
use crate::segment::Index;
use crate::size::{ALIGN, Block, WORD};

#[derive(Clone, Copy)]
struct PlainCaller {
    heap: &'static Heap,
    get_thread: fn() -> &'static Thread,
}

impl Caller for PlainCaller {
    fn heap(self) -> &'static Heap {
        self.heap
    }

    fn thread(self) -> &'static Thread {
        (self.get_thread)()
    }

    fn attached(self) -> &'static Thread {
        (self.get_thread)()
    }
}

/// A textbook boundary-tag heap behind one lock. Its calls behave as the C functions do.
pub struct PlainHeap<I> {
    caller: PlainCaller,
    index: I,
    /// The Release that sets it pairs with the Acquire that reads it.
    is_index_installed: AtomicBool,
}

impl<I: Index + 'static> PlainHeap<I> {
    /// # Safety
    /// Nothing else ever allocates from `heap`, and `get_thread` returns the calling thread's record.
    pub(crate) const unsafe fn new(
        heap: &'static Heap,
        get_thread: fn() -> &'static Thread,
        index: I,
    ) -> Self {
        Self {
            caller: PlainCaller { heap, get_thread },
            index,
            is_index_installed: AtomicBool::new(false),
        }
    }

    /// One with a heap of its own, which is never unmapped: for tests.
    pub fn create_isolated(index: I) -> &'static Self {
        static PLACEHOLDER: Placeholder = Placeholder::new();
        // SAFETY: zeros are an empty heap, and any thread may call as a placeholder.
        unsafe {
            let heap = Box::leak(Box::<Heap>::new_zeroed().assume_init());
            Box::leak(Box::new(Self::new(heap, || PLACEHOLDER.thread(), index)))
        }
    }

    pub fn index(&self) -> &I {
        &self.index
    }

    /// # Safety
    /// As for [`freeze`](crate::tool::freeze).
    #[must_use]
    pub unsafe fn freeze(&self) -> Frozen {
        self.caller.heap.freeze()
    }

    /// Returns every free page to the kernel.
    pub fn trim(&self) {
        self.caller.heap.trim(self.caller.thread(), 0);
    }

    fn serve(&'static self, request: Request) -> Option<Block> {
        let heap = self.caller.heap;
        if !self.is_index_installed.load(Acquire) {
            heap.options().arena_max.set(1);
            heap.arenas.first.state.lock().segments.index = Some(&self.index);
            self.is_index_installed.store(true, Release);
        }
        serve_outlined(self.caller, request, None)
    }

    /// `align` is a power of two.
    pub fn allocate(
        &'static self,
        size: usize,
        align: usize,
        is_zeroed: bool,
    ) -> Option<NonNull<u8>> {
        self.serve(Request::new(size, align, is_zeroed)?)
            .map(Block::pointer)
    }

    fn release(&self, live: Live, call: Call) {
        match live {
            Live::Chunk(live) => self.caller.heap.release_chunk(self.caller.thread(), live),
            _ => super::free::release(self.caller, live, call),
        }
    }

    /// # Safety
    /// If it is a block in use, the caller has finished with it.
    pub unsafe fn free(&self, block: NonNull<u8>) {
        self.release(
            self.caller
                .heap
                .arenas
                .get_live(block.addr().get(), Call::Free),
            Call::Free,
        );
    }

    /// # Safety
    /// If it is a block in use, it is the caller's. On success only the result is.
    pub unsafe fn reallocate(
        &'static self,
        block: NonNull<u8>,
        size: usize,
    ) -> Option<NonNull<u8>> {
        let heap = self.caller.heap;
        let old = heap.arenas.get_live(block.addr().get(), Call::Realloc);
        let mut request = Request::new(size, ALIGN, false)?;
        let resized = match old {
            Live::Chunk(live) => heap.resize_chunk(self.caller.thread(), live, request.chunk_size),
            Live::Mapped(mapping) => heap.resize_mapped(mapping, size),
            Live::Slot(_) | Live::Foreign(_) => None,
        };
        if let Some(block) = resized {
            return Some(block.pointer());
        }
        request.reserved_size = get_reserved_size(old.usable_size() + WORD, request.chunk_size);
        let new = self.serve(request)?.pointer();
        // SAFETY: both blocks are the caller's, and have at least this many usable bytes.
        unsafe { copy_contents(new, block, old.usable_size().min(request.chunk_size - WORD)) };
        self.release(old, Call::Realloc);
        Some(new)
    }

    /// Moves a chunk out of sparse memory, to an address that the index is not asked about.
    ///
    /// # Safety
    /// If it is a block in use, it is the caller's. Afterwards only the result is.
    pub unsafe fn relocate(&self, block: NonNull<u8>) -> NonNull<u8> {
        let heap = self.caller.heap;
        match heap.arenas.get_live(block.addr().get(), Call::Relocate) {
            Live::Chunk(live) => {
                (heap.relocate_chunk(self.caller.thread(), live)).map_or(block, Block::pointer)
            }
            _ => block,
        }
    }
}
