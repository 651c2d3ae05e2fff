//! Changing what the loader has bound, and what it will bind.

use std::ops::Range;
use std::ptr::with_exposed_provenance_mut as pointer;

use libc::{Elf64_Phdr, Elf64_Sym};

use super::symbols::{STT_GNU_IFUNC, TYPE_BITS};
use super::{Object, Symbols};
use crate::sys::{page_size, round_down, round_up, syscall};

const STT_NOTYPE: u8 = 0;
const STT_FUNC: u8 = 2;

impl Symbols {
    /// Makes later look-ups of each name in this object find the given function. Does nothing if
    /// the kernel will not let the table be written.
    ///
    /// # Safety
    /// Each function can stand in for the object's for the rest of the process.
    pub unsafe fn redirect(&self, targets: &[(&str, *const ())]) {
        self.object.while_writable(self.table.addr(), || {
            for &(name, target) in targets {
                for entry in self.definitions(name) {
                    // SAFETY: the table is writable now.
                    unsafe { self.set_address(entry, target.addr()) };
                }
            }
        });
    }

    /// Redirects each name for which `find_target` returns an address, and also every reference
    /// that the loader has already bound to it. Reads each object's relocations once.
    ///
    /// # Safety
    /// As for `redirect`.
    pub unsafe fn rebind(&self, find_target: &dyn Fn(&str) -> Option<usize>) {
        super::for_each(|object| {
            let Some(user) = object.symbols() else { return };
            for (symbol, slot_address) in user.references() {
                if !matches!(
                    symbol.st_info & TYPE_BITS,
                    STT_NOTYPE | STT_FUNC | STT_GNU_IFUNC
                ) {
                    continue;
                }
                let slot = pointer::<usize>(slot_address);
                // SAFETY: a relocation against a function fills a word of the object's.
                let bound_address = unsafe { slot.read_unaligned() };
                if self.object.contains(bound_address)
                    && let Some(name) = user.get_name(symbol)
                    && let Some(target) = find_target(name)
                    && self.address(name) == Some(bound_address)
                {
                    // SAFETY: the word is writable during the call.
                    object.while_writable(slot_address, || unsafe { slot.write_unaligned(target) });
                }
            }
        });
        self.object.while_writable(self.table.addr(), || {
            for entry in self.all_definitions() {
                // SAFETY: the entry is valid, and the table is writable now.
                unsafe {
                    if let Some(target) = self.get_name(&*entry).and_then(find_target) {
                        self.set_address(entry, target);
                    }
                }
            }
        });
    }

    /// # Safety
    /// `entry` is in this object's table, which is writable.
    unsafe fn set_address(&self, entry: *mut Elf64_Sym, address: usize) {
        // SAFETY: by the caller's contract.
        let symbol = unsafe { &mut *entry };
        // The loader adds the base back.
        symbol.st_value = address.wrapping_sub(self.object.base) as u64;
        // The loader would call an IFUNC's new value as its resolver.
        symbol.st_info = symbol.st_info & !TYPE_BITS | STT_FUNC;
    }
}

impl Object {
    /// Runs `write` with the pages around `address` writable, unless the kernel refuses.
    fn while_writable(self, address: usize, write: impl FnOnce()) {
        let Some((segment, range)) = self.segment_at(libc::PT_LOAD, address) else {
            return;
        };
        let page = page_size();
        let sealed = self
            .segments_of(libc::PT_GNU_RELRO)
            .next()
            .map(|(_, range)| round_down(range.start, page)..round_down(range.end, page));
        let (pages, usual) = match sealed.filter(|pages| pages.contains(&address)) {
            Some(pages) => (pages, libc::PROT_READ),
            None if segment.p_flags & libc::PF_W != 0 => return write(),
            None => (
                round_down(range.start, page)..round_up(range.end, page),
                self.protection(segment),
            ),
        };
        if protect(&pages, usual | libc::PROT_WRITE) {
            write();
            protect(&pages, usual);
        }
    }

    /// What the loader mapped a read-only segment with.
    fn protection(self, segment: &Elf64_Phdr) -> i32 {
        if segment.p_flags & libc::PF_X == 0 {
            return libc::PROT_READ;
        }
        libc::PROT_READ | libc::PROT_EXEC | self.branch_protection()
    }

    #[cfg(not(target_arch = "aarch64"))]
    fn branch_protection(self) -> i32 {
        0
    }

    /// `PROT_BTI`, if the processor has it and the object says that its code is ready for it.
    #[cfg(target_arch = "aarch64")]
    fn branch_protection(self) -> i32 {
        const PT_GNU_PROPERTY: u32 = 0x6474_e553;
        const NOTE_HEADER_WORDS: usize = 4;
        const FEATURE_1_AND: u32 = 0xc000_0000;
        const FEATURE_BTI: u32 = 1;
        const HWCAP2_BTI: u64 = 1 << 17;
        const PROT_BTI: i32 = 0x10;

        let Some((_, note)) = self.segments_of(PT_GNU_PROPERTY).next() else {
            return 0;
        };
        let start = std::ptr::with_exposed_provenance::<u32>(note.start);
        // SAFETY: the note is in a loaded segment, and `getauxval` has no preconditions.
        let (words, capabilities) = unsafe {
            let words = std::slice::from_raw_parts(start, note.len() / 4);
            (words, libc::getauxval(libc::AT_HWCAP2))
        };
        let mut properties = words.get(NOTE_HEADER_WORDS..).unwrap_or_default();
        while let [kind, len, rest @ ..] = properties {
            if let (FEATURE_1_AND, [features, ..]) = (*kind, rest) {
                let is_on = features & FEATURE_BTI != 0 && capabilities & HWCAP2_BTI != 0;
                return if is_on { PROT_BTI } else { 0 };
            }
            properties = rest
                .get(round_up(*len as usize, 8) / 4..)
                .unwrap_or_default();
        }
        0
    }
}

fn protect(pages: &Range<usize>, protection: i32) -> bool {
    let arguments = [pages.start, pages.len(), protection as usize, 0, 0, 0];
    // SAFETY: the pages never have less access than the loader left them with.
    unsafe { syscall(libc::SYS_mprotect, arguments) }.is_ok()
}
