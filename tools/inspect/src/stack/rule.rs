//! Reducing a function's `.eh_frame` entry to how its caller's frame is found.

use std::ops::Range;

use gimli::{
    BaseAddresses, CfaRule, EhFrame, EhFrameHdr, EndianSlice, NativeEndian, Operation, Pointer,
    Register, RegisterRule, UnwindContext, UnwindContextStorage, UnwindExpression, UnwindSection,
    UnwindTableRow,
};

use super::modules::Object;
use super::registers::{FP, SP};

#[derive(Clone, Copy)]
pub enum Base {
    Sp,
    Fp,
    /// The canonical frame address: the caller's stack pointer.
    Cfa,
}

/// An address on the stack.
#[derive(Clone, Copy)]
pub struct Place {
    pub base: Base,
    pub offset: i32,
}

#[derive(Clone, Copy)]
pub struct Rule {
    pub cfa: Place,
    /// `cfa` is where the address is stored, as in a frame that realigns the stack.
    pub cfa_is_stored: bool,
    /// `None` while it is still in the link register.
    pub return_address: Option<Place>,
    /// `None` if the function leaves the register alone.
    pub frame_pointer: Option<Place>,
    /// The caller was interrupted, so its address is exact and not a return address.
    pub is_signal: bool,
    pub is_guess: bool,
}

/// Small enough for a signal stack, where gimli's default is not.
struct Storage;

impl UnwindContextStorage<usize> for Storage {
    type Rules = [(Register, RegisterRule<usize>); 24];
    type Stack = Vec<UnwindTableRow<usize, Self>>;
}

type Bytes = EndianSlice<'static, NativeEndian>;

impl Rule {
    /// The rule at any function's first instruction.
    pub const AT_ENTRY: Self = {
        let is_pushed = cfg!(target_arch = "x86_64");
        let return_slot = Place {
            base: Base::Sp,
            offset: 0,
        };
        Self {
            cfa: Place {
                base: Base::Sp,
                offset: if is_pushed { 8 } else { 0 },
            },
            cfa_is_stored: false,
            return_address: if is_pushed { Some(return_slot) } else { None },
            frame_pointer: None,
            is_signal: false,
            is_guess: false,
        }
    };

    /// The rule at `pc`, or `None` if the stack cannot be followed from there.
    pub fn at(pc: usize, object: &Object) -> Option<Self> {
        // Neither section's length is known here, but each says where its own contents end.
        let section = |Range { start, end }| {
            // SAFETY: the object is loaded, as one of its functions is on the stack.
            (start != 0 && start < end)
                .then(|| unsafe { std::slice::from_raw_parts(start as *const u8, end - start) })
        };
        let bases = BaseAddresses::default().set_eh_frame_hdr(object.eh_frame_hdr as u64);
        let header = section(object.eh_frame_hdr..object.range.end)?;
        let header = EhFrameHdr::new(header, NativeEndian);
        let header = header.parse(&bases, size_of::<usize>() as u8).ok()?;
        let Pointer::Direct(start) = header.eh_frame_ptr() else {
            return None;
        };
        let bases = bases.set_eh_frame(start);
        let frames = EhFrame::new(section(start as usize..object.range.end)?, NativeEndian);
        #[cfg(target_arch = "aarch64")]
        let frames = {
            let mut frames = frames;
            frames.set_vendor(gimli::Vendor::AArch64);
            frames
        };
        let entry =
            (header.table()?).fde_for_address(&frames, &bases, pc as u64, EhFrame::cie_from_offset);
        // V8's built-in functions are in its file, but are generated code all the same.
        let Ok(entry) = entry else {
            return super::guess::rule(pc);
        };
        // What called `main` is of no interest.
        if entry.initial_address()
            == super::OUTERMOST.load(std::sync::atomic::Ordering::Relaxed) as u64
        {
            return None;
        }
        let mut context = UnwindContext::<usize, Storage>::new_in();
        let row = (entry.unwind_info_for_address(&frames, &bases, &mut context, pc as u64)).ok()?;

        let evaluate = |expression| simple(expression, &frames, entry.cie().encoding());
        let saved = |register| match row.register(register) {
            None | Some(RegisterRule::SameValue) => Some(None),
            Some(RegisterRule::Offset(offset)) => place(Base::Cfa, offset).map(Some),
            Some(RegisterRule::Expression(expression)) => Some(Some(evaluate(expression)?.0)),
            Some(_) => None,
        };
        let (cfa, cfa_is_stored) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => {
                (place(base(register)?, offset)?, false)
            }
            CfaRule::Expression(expression) => evaluate(expression)?,
        };
        Some(Self {
            cfa,
            cfa_is_stored,
            return_address: saved(entry.cie().return_address_register())?,
            frame_pointer: saved(FP).flatten(),
            is_signal: entry.is_signal_trampoline(),
            is_guess: false,
        })
    }
}

fn base(register: Register) -> Option<Base> {
    match register {
        SP => Some(Base::Sp),
        FP => Some(Base::Fp),
        _ => None,
    }
}

fn place(base: Base, offset: i64) -> Option<Place> {
    let offset = offset.try_into().ok()?;
    Some(Place { base, offset })
}

/// Reads the only expressions that compilers and glibc put in a caller's frame: a register plus
/// an offset, and then perhaps a load.
fn simple(
    expression: UnwindExpression<usize>,
    frames: &EhFrame<Bytes>,
    encoding: gimli::Encoding,
) -> Option<(Place, bool)> {
    let mut operations = expression.get(frames).ok()?.operations(encoding);
    let Operation::RegisterOffset {
        register, offset, ..
    } = operations.next().ok()??
    else {
        return None;
    };
    let loads = match operations.next().ok()? {
        None => false,
        Some(Operation::Deref { .. }) if operations.next().ok()?.is_none() => true,
        Some(_) => return None,
    };
    Some((place(base(register)?, offset)?, loads))
}
