//! The checker: an allocator that notices what a program does wrong with its blocks.
//!
//! ```text
//!   on the heap   | red zone | block | red zone |             freed: poisoned, in quarantine
//!   in a slot     |##guard##| red zone | block |##guard##|    freed: guarded all over
//! ```
//!
//! What is known of a block is in the [`ledger`], where no overflow can reach it. The [`shade`]
//! tells `memcpy` and its kin which bytes are out of bounds.

mod annotations;
mod bytes;
mod calls;
mod coroutines;
mod crashes;
mod exact;
mod exec;
mod faults;
mod fills;
mod leaks;
mod ledger;
mod lsan;
mod numbers;
mod policy;
pub mod pools;
mod quarantine;
mod remains;
mod report;
mod requests;
mod scope;
mod shade;
mod slots;
mod spares;
mod stop;
mod variables;
mod zones;

use std::ptr::NonNull;
use std::sync::OnceLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use kerf::Kerf;
use kerf::tool::{ALIGN, Allocator};
use kerf_records::Frame;
use kerf_records::check::{Act, Event, Origin, Release, SETTINGS_VARIABLE, Settings};
use ledger::{Access, Block, Home};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::mark::world;
use crate::memory::private;
use crate::process::{self, Tool, signal_stack, signals};
use crate::stack::{self, StackId};
use crate::sys::{self, Environment, Freeze, errno};

static SETTINGS: OnceLock<Settings> = OnceLock::new();
/// A child may then inherit a block that another thread was halfway through freeing.
static FORKED_AMONG_THREADS: AtomicBool = AtomicBool::new(false);

#[inline(always)]
fn settings() -> &'static Settings {
    SETTINGS.get().expect("set when the tool was chosen")
}

/// The frames kept where time does not matter: for guarded blocks, and for faults.
const FULL_DEPTH: usize = 64;

#[cold]
#[inline(never)]
fn full_stack() -> StackId {
    stack::capture_at_least(FULL_DEPTH)
}

/// The part of a stack that is kept for every block, by which full and short stacks are compared.
fn innermost(stack: StackId) -> &'static [Frame] {
    let frames = stack.frames();
    &frames[..frames.len().min(settings().depth)]
}

/// Runs before the first allocation.
pub fn configure(environment: Environment) {
    let text = environment.get(SETTINGS_VARIABLE.as_bytes());
    let read = serde_json::from_slice(text.unwrap_or_default());
    _ = SETTINGS.set(read.unwrap_or_else(|error| {
        sys::fatal(format_args!(
            "{SETTINGS_VARIABLE} is not as `kerf check` sets it: {error}"
        ))
    }));
    private::set_spare_aside();
    stack::set_depth(settings().depth);
}

pub fn start(environment: Environment) {
    exec::remember(environment);
    calls::open_shortcuts();
    quarantine::start();
    signal_stack::start();
    signals::start(Some(faults::WATCH));
    report::send(|_| Event::Started);
    scope::detect_forwarding_malloc();
    let objects = scope::list_program_objects();
    if !objects.is_empty() {
        calls::route_by_caller();
        requests::patch_objects(&objects);
        variables::start(&objects);
    }
}

/// These functions are exported whichever tool runs.
pub fn find_originals() {
    calls::find_originals();
    if Tool::chosen() != Tool::Check {
        calls::step_aside();
        annotations::step_aside();
        coroutines::step_aside();
    }
    annotations::find_originals();
    exec::find_originals();
    coroutines::find_originals();
}

/// In lock order.
pub fn locks() -> [&'static dyn Freeze; 7] {
    [
        annotations::lock(),
        variables::lock(),
        policy::lock(),
        quarantine::lock(),
        remains::lock(),
        slots::lock(),
        report::lock(),
    ]
}

pub fn before_fork() {
    FORKED_AMONG_THREADS.fetch_or(!sys::clib::is_single_threaded(), Relaxed);
}

pub fn in_child() {
    ledger::begin_generation();
    // These counts are the parent's to report.
    _ = (slots::take_guarded_count(), exact::take_skipped_count());
    if Tool::chosen() == Tool::Check {
        report::send(|_| Event::Forked);
    }
}

/// For a process that exits, perhaps from its handler for a fault.
pub fn finish_at_exit(sp: usize) {
    crashes::report_unless_recovered(None);
    finish(sp, &[]);
}

/// The last look at the heap. All the calling thread's pointers are above `sp` or in `registers`.
fn finish(sp: usize, registers: &[usize]) {
    let unfinished = |why: String| report::send(|_| Event::Unfinished(why));
    if process::is_inside_allocator() {
        return unfinished("it exited from a signal handler that interrupted malloc".into());
    }
    lift_memory_limits();
    annotations::verify_all();
    let outcome = stop_world(sp, |world| {
        let (totals, lost) = leaks::survey(world, registers, leaks::Occasion::End)?;
        report::send(|draft| Event::Finished(totals, lost.listed(draft)));
        Ok(())
    });
    if let Err(error) = outcome.flatten() {
        faults::inspect_all();
        unfinished(error.to_string());
    }
}

fn stop_world<T>(sp: usize, work: impl FnOnce(&world::Stopped) -> T) -> std::io::Result<T> {
    exact::end_all();
    world::stop(sp, &locks(), work)
}

/// Runs a call of the program's. A fill word left in a register could be blamed for a later crash.
#[inline(always)]
fn serve<T>(call: impl FnOnce() -> T) -> T {
    let result = process::uninterrupted(call);
    sys::cpu::clear_scratch_registers();
    result
}

/// The scan needs memory, and the program has no more use for its limits.
fn lift_memory_limits() {
    for resource in [Resource::As, Resource::Data] {
        let mut limit = getrlimit(resource);
        if limit.current != limit.maximum {
            limit.current = limit.maximum;
            _ = setrlimit(resource, limit);
        }
    }
}

pub struct Checker;

#[derive(Clone, Copy)]
struct Request {
    size: usize,
    align: usize,
    origin: Origin,
    /// Room for it to grow in.
    spare: usize,
}

impl Request {
    #[inline(always)]
    fn placed(self, (address, home): (usize, Home), stack: StackId) -> Block {
        Block::new(address, self.size, home, self.origin, stack)
    }
}

impl Checker {
    #[inline(never)]
    pub fn allocate_as(origin: Origin, size: usize, align: usize) -> Option<NonNull<u8>> {
        let request = Request {
            size,
            align: align.max(ALIGN),
            origin,
            spare: 0,
        };
        serve(|| {
            let stack = stack::capture();
            policy::permit(size, origin)?;
            create(request, stack, 0)
        })
    }

    /// `size` is the one that the caller believes the block to have. Any address is safe.
    #[inline(never)]
    pub fn release(call: Release, address: usize, size: Option<usize>) {
        if address != 0 {
            quarantine::prefetch(address, 48);
            serve(|| destroy(call, address, size, policy::stack_of_free()));
        }
    }
}

/// Makes a block, and leaves its first `kept` bytes for the caller to fill.
#[inline(always)]
fn create(request: Request, stack: StackId, kept: usize) -> Option<NonNull<u8>> {
    #[inline(never)]
    fn create_other(request: Request, stack: StackId, kept: usize) -> Option<NonNull<u8>> {
        create_inline(request, stack, kept)
    }
    // As for `Block::if_small`.
    match request {
        Request {
            size: ..zones::SMALL,
            align: ALIGN,
            spare: 0,
            ..
        } => create_inline(request, stack, kept),
        _ => create_other(request, stack, kept),
    }
}

#[inline(always)]
fn create_inline(request: Request, stack: StackId, kept: usize) -> Option<NonNull<u8>> {
    if request.size | request.align > Block::MAX_SIZE {
        return errno::fail(libc::ENOMEM);
    }
    if policy::wants_guard(request.size, stack)
        && let Some(guarded) = create_in_slot(request, kept)
    {
        return Some(guarded);
    }
    prepare(request.placed(take_from_heap(request)?, stack), kept)
}

#[cold]
#[inline(never)]
fn create_in_slot(request: Request, kept: usize) -> Option<NonNull<u8>> {
    let block = request.placed(slots::take(request)?, full_stack());
    let junk = if block.origin == Origin::Calloc {
        0
    } else {
        fills::most_junk()
    };
    if junk > 0 {
        numbers::add_candidate(&block);
    }
    let filled = block.size.min(kept + junk);
    if filled >= 4 * sys::page_size() {
        private::populate(block.address, filled);
    }
    prepare(block, kept).inspect(|new| {
        if kept == 0 {
            exact::begin(new.addr().get());
        }
    })
}

/// If there is no memory for its entry in the ledger, the block's own is lost too.
#[inline(always)]
fn prepare(block: Block, kept: usize) -> Option<NonNull<u8>> {
    ledger::enter(&block).or_else(|| enter_after_draining(&block))?;
    lsan::excuse_if_disabled(&block);
    fills::count(0, block.size);
    // SAFETY: the block and its zones were set aside just now.
    unsafe {
        if block.origin != Origin::Calloc {
            fills::put_junk(&block, kept);
        }
        zones::paint(&block);
    }
    NonNull::new(block.address as *mut u8)
}

#[cold]
#[inline(never)]
fn enter_after_draining(block: &Block) -> Option<()> {
    drain();
    ledger::enter(block).or_else(|| errno::fail(libc::ENOMEM))
}

/// Lets go of freed blocks, for memory has run out.
fn drain() {
    quarantine::drain();
    slots::unmap_retired();
}

#[inline(always)]
fn take_from_heap(request: Request) -> Option<(usize, Home)> {
    let front = zones::front_len(request.size).max(request.align);
    let len = front + zones::room(request.size + request.spare);
    let base = match (request.align, request.origin) {
        (ALIGN, Origin::Calloc) => Kerf::allocate_zeroed(len),
        (ALIGN, _) => Kerf::allocate(len),
        (align, _) => Kerf::allocate_aligned(len, align),
    };
    let base = base.or_else(|| take_after_draining(len, request.align, request.origin))?;
    Some((base.addr().get() + front, Home::Heap { front }))
}

#[cold]
#[inline(never)]
fn take_after_draining(len: usize, align: usize, origin: Origin) -> Option<NonNull<u8>> {
    drain();
    match origin {
        Origin::Calloc => Kerf::allocate_zeroed(len),
        _ => Kerf::allocate_aligned(len, align),
    }
}

#[inline(always)]
fn destroy(call: Release, address: usize, size: Option<usize>, stack: StackId) {
    match ledger::claim_on_heap(address, stack) {
        Some(block) => finish_with(block, call, size),
        None => destroy_other(call, address, size),
    }
}

#[cold]
#[inline(never)]
fn destroy_other(call: Release, address: usize, size: Option<usize>) {
    match ledger::claim(address, full_stack()) {
        Some(block) => finish_with(block, call, size),
        None => report::bad_release(call, address, size),
    }
}

#[inline(always)]
fn finish_with(block: Block, call: Release, size: Option<usize>) {
    let right = block.origin.release();
    let expected = call == right || (call, right) == (Release::Realloc, Release::Free);
    if !expected || size.is_some_and(|size| size != block.size) {
        report::mismatch(block.address, call, block.address, size);
    }
    match block.if_small() {
        Some(small) => dispose(small),
        None => dispose_of_other(block.address),
    }
}

#[inline(never)]
fn dispose_of_other(address: usize) {
    if let Some(block) = ledger::find(address) {
        dispose(block);
    }
}

/// Deals with a block that this thread has claimed.
#[inline(always)]
fn dispose(block: Block) {
    if let Home::Slot { .. } = block.home {
        exact::end(block.address);
    }
    fills::count(block.size, 0);
    annotations::forget_range(block.address, block.size);
    // SAFETY: nobody else can give the block's memory back.
    unsafe { zones::verify(&block) };
    match block.home {
        Home::Heap { .. } => quarantine::admit(&block),
        Home::Slot { .. } => slots::retire(&block),
    }
}

/// `realloc` moves every block, which exposes stale pointers. Only a large block that grows by
/// small steps sometimes stays, or the copying would take quadratic time.
fn reallocate(address: usize, size: usize, stack: StackId) -> Option<NonNull<u8>> {
    const LARGE: usize = 4096;
    let mut request = Request {
        size,
        align: ALIGN,
        origin: Origin::Realloc,
        spare: 0,
    };
    policy::permit(size, request.origin)?;
    exact::end(address);
    let Some(old) = ledger::find(address).filter(Block::is_live) else {
        report::bad_release(Release::Realloc, address, None);
        return create(request, stack, 0);
    };
    if old.size >= LARGE && (old.size + 1..old.size + old.size / 8).contains(&size) {
        if old.origin == Origin::Realloc && grow_in_place(old, size, stack) {
            return NonNull::new(address as *mut u8);
        }
        request.spare = size / 4;
    }
    let kept = size.min(old.size);
    let new = create(request, stack, kept)?;
    // SAFETY: both blocks have so many bytes.
    unsafe { calls::unchecked_copy(new.addr().get(), address, kept) };
    destroy(Release::Realloc, address, None, stack);
    if kept > 0 {
        exact::begin(new.addr().get());
    }
    Some(new)
}

fn grow_in_place(old: Block, size: usize, stack: StackId) -> bool {
    let new = Block::new(old.address, size, old.home, old.origin, stack);
    let fits = match old.home {
        Home::Heap { front } => quarantine::capacity(&old) >= Some(front + zones::room(size)),
        Home::Slot { .. } => slots::extend(&old, &new),
    };
    if fits {
        // SAFETY: the block is the caller's, and has the room.
        unsafe {
            zones::verify(&old);
            shade::clear_both(zones::both(&old));
            fills::put_junk(&new, old.size);
            zones::paint(&new);
        }
        ledger::count_freed(ledger::own_amount(&old));
        fills::count(old.size, size);
        ledger::enter(&new);
    }
    fits
}

impl Allocator for Checker {
    #[inline(always)]
    fn allocate(size: usize) -> Option<NonNull<u8>> {
        Self::allocate_as(Origin::Malloc, size, ALIGN)
    }

    #[inline(always)]
    fn allocate_zeroed(size: usize) -> Option<NonNull<u8>> {
        Self::allocate_as(Origin::Calloc, size, ALIGN)
    }

    #[inline(always)]
    fn allocate_aligned(size: usize, align: usize) -> Option<NonNull<u8>> {
        Self::allocate_as(Origin::Memalign, size, align)
    }

    #[inline(never)]
    unsafe fn reallocate(block: NonNull<u8>, size: usize) -> Option<NonNull<u8>> {
        serve(|| reallocate(block.addr().get(), size, stack::capture()))
    }

    #[inline(always)]
    unsafe fn free(block: *mut u8) {
        Self::release(Release::Free, block.addr(), None);
    }

    #[inline(always)]
    unsafe fn free_sized(block: *mut u8, size: usize) {
        Self::release(Release::Free, block.addr(), Some(size));
    }

    unsafe fn usable_size(block: NonNull<u8>) -> usize {
        match ledger::find(block.addr().get()) {
            Some(block) if block.is_live() => return block.size,
            Some(freed) => process::uninterrupted(|| {
                let act = Act::Call("malloc_usable_size".into(), freed.size);
                report::access(&freed, freed.address, Access::Read, act, full_stack());
            }),
            None => {}
        }
        0
    }
}
