//! Unwinding a stack frame by frame, noting each word that the result depends on.

use std::collections::HashMap;
use std::ops::Range;

use kerf_records::Frame;
use rustc_hash::FxBuildHasher;

use super::guess;
use super::memo::Probe;
use super::modules::{Modules, Object};
use super::registers::{Registers, unsigned};
use super::rule::{Base, Place, Rule};
use crate::sys::{maps, own_code};

/// How many of this library's own frames a walk may pass.
const OWN_FRAMES: usize = 32;
/// How many frames a search for one of them visits.
const MAX_SEARCH_DEPTH: usize = 96;

/// What is known about one code address.
#[derive(Clone, Copy)]
struct Site {
    /// `None` in this library.
    frame: Option<Frame>,
    rule: Option<Rule>,
}

/// The frame of a function that has called another.
pub struct ActiveFrame {
    /// `None` in this library.
    pub call_site: Option<Frame>,
    pub pc: usize,
    /// From its stack pointer to its canonical frame address.
    pub range: Range<usize>,
    pub frame_pointer: usize,
    /// Where it has saved its return address and its caller's frame pointer, or zero.
    pub saved_slots: [usize; 2],
}

pub struct Walker {
    pub modules: Modules,
    sites: HashMap<usize, Site, FxBuildHasher>,
    frames: Vec<Frame>,
    trail: Trail,
}

impl Walker {
    pub const fn new() -> Self {
        Self {
            modules: Modules::new(),
            sites: HashMap::with_hasher(FxBuildHasher),
            frames: Vec::new(),
            trail: Trail {
                origin: 0,
                probes: Vec::new(),
                complete: false,
                return_slot: 0,
            },
        }
    }

    pub fn walk(&mut self, mut registers: Registers, depth: usize) {
        self.frames.clear();
        self.trail.restart(registers.sp);
        for index in 0..depth + OWN_FRAMES {
            let mut site = self.site(registers.pc);
            if index == 0 && site.rule.is_none() && registers.has_just_been_called() {
                site.rule = Some(Rule::AT_ENTRY);
            }
            self.frames.extend(site.frame);
            if self.frames.len() == depth {
                break;
            }
            match site.rule.and_then(|rule| self.trail.step(registers, rule)) {
                Some(caller) => registers = caller,
                None => break,
            }
        }
    }

    /// The registers of the frame that is at `pc` with the stack pointer `sp`, if it is on the stack.
    pub fn find_registers(
        &mut self,
        mut registers: Registers,
        pc: usize,
        sp: usize,
    ) -> Option<Registers> {
        self.trail.restart(registers.sp);
        for _ in 0..MAX_SEARCH_DEPTH {
            if (registers.pc, registers.sp) == (pc, sp) {
                return Some(registers);
            }
            let rule = self.site(registers.pc).rule?;
            registers = self.trail.step(registers, rule)?;
        }
        None
    }

    /// The frame that contains `address`. The search ends at a signal frame.
    pub fn find_owner(&mut self, mut registers: Registers, address: usize) -> Option<ActiveFrame> {
        self.trail.restart(registers.sp);
        for _ in 0..MAX_SEARCH_DEPTH {
            let site = self.site(registers.pc);
            let rule = site.rule.filter(|rule| !rule.is_signal && !rule.is_guess)?;
            let caller = self.trail.step(registers, rule)?;
            if (registers.sp..caller.sp).contains(&address) {
                return Some(ActiveFrame {
                    call_site: site.frame,
                    pc: registers.pc,
                    range: registers.sp..caller.sp,
                    frame_pointer: self.trail.read(registers.fp_slot, true)?,
                    saved_slots: [
                        self.trail.return_slot,
                        rule.frame_pointer.map_or(0, |_| caller.fp_slot),
                    ],
                });
            }
            registers = caller;
        }
        None
    }

    /// The last walk's frames, innermost first.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// The words that decided the last walk, unless something else had a part in it.
    pub fn probes(&self) -> Option<&[Probe]> {
        self.trail.complete.then_some(&self.trail.probes)
    }

    /// Says whether a library that had been on a stack is gone.
    pub fn forget_unloaded(&mut self) -> bool {
        let gone = self.modules.take_unloaded();
        if !gone.is_empty() {
            (self.sites).retain(|pc, _| !gone.iter().any(|range| range.contains(pc)));
        }
        !gone.is_empty()
    }

    fn site(&mut self, pc: usize) -> Site {
        *self.sites.entry(pc).or_insert_with(|| {
            let Some(object) = Object::containing(pc) else {
                let frame = Some(Frame::new(None, pc));
                return Site {
                    frame,
                    rule: guess::rule(pc),
                };
            };
            let frame = (!own_code().contains(&pc))
                .then(|| Frame::new(self.modules.index_of(&object), pc - object.bias));
            let rule = Rule::at(pc, &object);
            Site { frame, rule }
        })
    }
}

/// The reads of one walk.
struct Trail {
    origin: usize,
    probes: Vec<Probe>,
    complete: bool,
    /// Where the last step read a return address.
    return_slot: usize,
}

impl Trail {
    fn restart(&mut self, origin: usize) {
        self.origin = origin;
        self.probes.clear();
        self.complete = true;
    }

    fn step(&mut self, now: Registers, rule: Rule) -> Option<Registers> {
        let mut fp = None;
        let mut locate = |trail: &mut Self, place: Place, cfa: usize| {
            let base = match place.base {
                Base::Sp => now.sp,
                Base::Cfa => cfa,
                Base::Fp => {
                    fp = fp.or_else(|| trail.read(now.fp_slot, true));
                    fp?
                }
            };
            base.checked_add_signed(place.offset as isize)
        };
        let mut cfa = locate(self, rule.cfa, 0)?;
        if rule.cfa_is_stored {
            cfa = self.read(cfa, true)?;
        }
        // Only a signal moves from one stack to another.
        if cfa < now.sp && !rule.is_signal {
            return None;
        }
        if rule.is_guess && cfa - now.sp > guess::LONGEST_FRAME {
            return None;
        }
        let pc = match rule.return_address {
            Some(place) => {
                self.return_slot = locate(self, place, cfa)?;
                self.read(self.return_slot, false)?
            }
            None => unsigned(now.link?),
        };
        let fp_slot = match rule.frame_pointer {
            Some(place) => locate(self, place, cfa)?,
            None => now.fp_slot,
        };
        Some(Registers {
            pc: pc.checked_sub(usize::from(!rule.is_signal))?,
            sp: cfa,
            fp_slot,
            link: None,
        })
    }

    fn read(&mut self, slot: usize, points_into_stack: bool) -> Option<usize> {
        if !slot.is_multiple_of(size_of::<usize>()) || !maps::was_readable(slot) {
            self.complete = false;
            return None;
        }
        // SAFETY: the word is aligned and mapped.
        let word = unsigned(unsafe { (slot as *const usize).read_volatile() });
        match Probe::new(self.origin, slot, word, points_into_stack) {
            Some(probe) => self.probes.push(probe),
            None => self.complete = false,
        }
        Some(word)
    }
}
