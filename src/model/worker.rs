//! One of a program's threads, and its calls.

use std::cell::Cell;
use std::ops::Range;
use std::ptr;

use super::blocks::Filled;
use super::program::{Program, kernel};
use crate::arena::Arena;
use crate::cache::{Placeholder, Thread};
use crate::heap::{self, Caller, Heap};
use crate::policy::Site;
use crate::size::{ALIGN, Block, SizeClass, WORD};
use crate::sys::simulated::{CallKind, run_call};
use crate::sys::{clib, errno, page_size, round_down, round_up};

static UNATTACHED: Placeholder = Placeholder::new();
static DETACHED: Placeholder = Placeholder::new();

pub struct Worker<'a> {
    program: &'a Program,
    record: Cell<&'static Thread>,
}

impl Caller for &Worker<'_> {
    fn heap(self) -> &'static Heap {
        self.program.heap
    }

    fn thread(self) -> &'static Thread {
        self.record.get()
    }

    fn attached(self) -> &'static Thread {
        if ptr::eq(self.thread(), UNATTACHED.thread())
            && let Some(record) = self.heap().threads.attach(&self.heap().arenas)
        {
            let mut records = self.program.records.lock().unwrap();
            let address = ptr::from_ref(record).addr();
            assert!(!records.contains(&address), "two threads have one record");
            records.push(address);
            self.record.set(record);
        }
        self.thread()
    }
}

fn pages_of(block: Filled) -> Range<usize> {
    round_down(block.address, page_size())..round_up(block.address + block.usable, page_size())
}

pub fn classify_allocation(size: usize) -> CallKind {
    match size + WORD <= SizeClass::MAX_BLOCK_SIZE {
        true => CallKind::SmallAllocation,
        false => CallKind::Other,
    }
}

impl<'a> Worker<'a> {
    pub fn new(program: &'a Program) -> Self {
        let record = Cell::new(UNATTACHED.thread());
        Self { program, record }
    }

    /// A call may fail only if the kernel has refused something meanwhile.
    fn attempt(&self, call_kind: CallKind, call: impl FnOnce() -> Option<Block>) -> Option<Block> {
        let refused_before = kernel(|kernel| kernel.refused);
        errno::set(0);
        let block = run_call(call_kind, call);
        if block.is_none() {
            assert_eq!(errno::get(), libc::ENOMEM);
            assert!(kernel(|kernel| kernel.refused) > refused_before);
        }
        block
    }

    /// Checks a new block's header word against glibc's rules, and returns its usable size.
    fn usable_size(&self, block: Block, size: usize) -> usize {
        let usable = heap::get_usable_size(self, block.address());
        let chunk = round_up(size + WORD, ALIGN).max(32);
        if block.header() & 2 == 0 {
            assert_eq!((block.header(), usable), (chunk | 1, chunk - WORD));
        } else {
            let tail = if clib::glibc_version() < 43 { 0 } else { WORD };
            let end = round_up(block.address() + chunk - WORD, page_size());
            assert_eq!(block.address() + usable + tail, end);
            assert_eq!(block.header(), (usable + ALIGN - tail) | 2);
        }
        usable
    }

    fn accept(&self, block: Block, size: usize) -> Filled {
        let usable = self.usable_size(block, size);
        self.program.blocks().add(block, usable)
    }

    fn accept_new(&self, block: Block, size: usize) -> Filled {
        let block = self.accept(block, size);
        let pages = pages_of(block);
        let is_changed = kernel(|kernel| kernel.space.changed.overlaps(&pages));
        assert!(!is_changed, "{block:x?} has another block's page state");
        block
    }

    /// Does as `mlock` or `madvise` would to a mapped block, or to its last page. glibc would unmap
    /// the block, so no later one may show that.
    pub fn change_pages(&self, block: Filled, whole: bool) {
        let Range { start, end } = pages_of(block);
        let start = if whole { start } else { end - page_size() };
        if block.block().header() & 2 != 0 {
            kernel(|kernel| kernel.space.changed.insert(start..end));
        }
    }

    pub fn malloc(&self, size: usize) -> Option<Filled> {
        // Requests of one class come from many sites.
        let block = self.attempt(classify_allocation(size), || {
            heap::allocate(self, size, Site::of(size))
        })?;
        Some(self.accept_new(block, size))
    }

    pub fn calloc(&self, size: usize) -> Option<Filled> {
        let block = self.attempt(classify_allocation(size), || {
            heap::allocate_zeroed(self, size)
        })?;
        let zeros = Filled {
            address: block.address(),
            usable: self.usable_size(block, size),
            byte: 0,
        };
        zeros.check();
        Some(self.accept_new(block, size))
    }

    pub fn memalign(&self, align: usize, size: usize) -> Option<Filled> {
        let block = self.attempt(classify_allocation(size), || {
            heap::allocate_aligned(self, size, align)
        })?;
        assert!(block.address().is_multiple_of(align));
        Some(self.accept_new(block, size))
    }

    /// The new block, or the old one if the call failed.
    pub fn realloc(&self, old: Filled, size: usize) -> Filled {
        self.program.blocks().remove(old);
        // SAFETY: the model had the block, and has given it up.
        let resized = self.attempt(CallKind::Release, || unsafe {
            heap::reallocate(self, old.address, size)
        });
        let Some(block) = resized else {
            // By glibc's formula, a mapped block needs another page for its last usable word.
            let grows = round_up(size + WORD, ALIGN) - WORD > old.usable;
            assert!(grows, "shrinking {old:x?} to {size:#x} failed");
            old.check();
            assert_eq!(heap::get_usable_size(self, old.address), old.usable);
            return self.program.blocks().add(old.block(), old.usable);
        };
        old.check_in(block.address(), size);
        self.accept(block, size)
    }

    pub fn relocate(&self, old: Filled) -> Filled {
        self.program.blocks().remove(old);
        // SAFETY: the model had the block, and has given it up.
        let block = run_call(CallKind::Release, || unsafe {
            heap::relocate(self, old.address)
        });
        old.check_in(block.address(), old.usable);
        let usable = heap::get_usable_size(self, block.address());
        assert_eq!(usable, old.usable);
        self.program.blocks().add(block, usable)
    }

    pub fn free(&self, block: Filled) {
        self.program.blocks().remove(block);
        // SAFETY: the model had the block, and has given it up.
        run_call(CallKind::Release, || unsafe {
            heap::free(self, block.address)
        });
    }

    /// Does what some call does once in a few hundred.
    #[cfg(test)]
    pub fn run_tick(&self) {
        self.heap().tick(self.attached());
    }

    /// The arena that the thread tries first.
    pub fn get_arena(&self) -> &'static Arena {
        self.thread()
            .with_home(Cell::get)
            .unwrap_or(&self.heap().arenas.first)
    }

    pub fn trim(&self, pad: usize) {
        self.heap().trim(self.thread(), pad);
    }

    pub fn mallopt(&self, parameter: i32, value: usize) {
        self.heap().options().set(parameter, value);
        self.heap().apply_settings(self.thread());
    }

    pub fn begin_fork(&self) {
        self.heap().prefork();
    }

    pub fn end_fork(&self) {
        assert!(self.heap().postfork());
    }

    /// Makes a fork that is under way go on as the child. The other threads have all died.
    pub fn become_child(&self) {
        let record = self.thread();
        // SAFETY: the record is this thread's, and `inherit` renews its lease.
        unsafe {
            if !record.is_placeholder() {
                record.end_lease();
            }
            self.heap().inherit(record);
        }
    }

    /// The record, if the thread had one. Later calls are like those from a late destructor.
    fn give_up_record(&self) -> Option<&'static Thread> {
        let record = self.record.replace(DETACHED.thread());
        let mut records = self.program.records.lock().unwrap();
        records.retain(|&address| address != ptr::from_ref(record).addr());
        Some(record).filter(|record| !record.is_placeholder())
    }

    /// Ends the thread through its exit hook.
    pub fn exit(&self) {
        if let Some(record) = self.give_up_record() {
            // SAFETY: it was this thread's, which no longer has it.
            unsafe { self.heap().detach(record) };
        }
    }

    /// Ends the thread without telling the heap.
    pub fn die(&self) {
        if let Some(record) = self.give_up_record() {
            // SAFETY: it was this thread's, which no longer has it.
            unsafe { record.end_lease() };
        }
    }
}
