//! A finding's stack as Valgrind might have seen it.
//!
//! Valgrind's stack begins with the function that it replaced, and kerf's with the caller of that.
//! Where kerf has one frame or none, Valgrind may have several, so some steps are optional.

use std::fs;

use kerf_records::check::{Act, Origin, Release};

use crate::check::finding::{DEFAULT_DEPTH, Finding, Stack};
use crate::check::runtime::{self, BELOW_MAIN, plain};
use crate::symbols::Frame;

/// Where Valgrind's replacements are, and the functions that it leaves alone.
const REPLACEMENTS: &str = "/usr/libexec/valgrind/vgpreload_memcheck-amd64-linux.so";
const C_LIBRARY: &str = "/usr/lib/x86_64-linux-gnu/libc.so.6";

/// A frame, under every name that Valgrind might give it.
pub struct Step<'a> {
    /// The first is the usual one.
    pub functions: Vec<String>,
    pub objects: Vec<String>,
    pub frame: Option<&'a Frame>,
    pub is_optional: bool,
}

pub struct View<'a> {
    pub steps: Vec<Step<'a>>,
    /// The call by which the program entered the C library, for an access made in there.
    pub entry: Option<usize>,
    /// Whether the stack goes on beyond the frames that were recorded.
    pub is_cut: bool,
}

impl<'a> View<'a> {
    pub fn of(finding: &'a Finding) -> Self {
        let fault = &finding.stacks.fault;
        let first = match &finding.act {
            None | Some(Act::Damage) => return Self::of_allocation(finding),
            Some(Act::Release(..)) if finding.origin == Some(Origin::Pool) => Vec::new(),
            Some(Act::Release(call, _)) => return Self::new(vec![release(*call)], fault),
            Some(Act::Instruction | Act::Crash | Act::Fault(_)) => Vec::new(),
            Some(Act::Call(name, _) | Act::Format(name)) => library_call(name),
        };
        let inside = (fault.iter()).take_while(|frame| runtime::is_c_library(&frame.module));
        let entry = (first.len() + inside.count()).checked_sub(1);
        let mut view = Self::new(first, fault);
        if matches!(finding.act, Some(Act::Instruction | Act::Fault(_)))
            && let Some(step) = view.steps.first_mut().filter(|_| entry.is_some())
            && runtime::is_string_function(plain(&step.functions[0]))
        {
            step.objects.push(REPLACEMENTS.to_owned());
        }
        Self { entry, ..view }
    }

    pub fn of_allocation(finding: &'a Finding) -> Self {
        const FORMS: [&str; 4] = [
            "",
            "RKSt9nothrow_t",
            "St11align_val_t",
            "St11align_val_tRKSt9nothrow_t",
        ];
        const ALIGNED: [&str; 4] = ["memalign", "posix_memalign", "aligned_alloc", "valloc"];
        let first = match finding.origin {
            Some(Origin::Malloc) | None => {
                vec![
                    replaced(["malloc", "realloc"]),
                    optional(replaced(["realloc", "reallocarray"])),
                ]
            }
            Some(Origin::Pool) => Vec::new(),
            Some(Origin::Calloc) => vec![replaced(["calloc"])],
            Some(Origin::Realloc) => {
                vec![replaced(["realloc"]), optional(replaced(["reallocarray"]))]
            }
            Some(Origin::Memalign) => vec![replaced(ALIGNED), optional(replaced(ALIGNED))],
            Some(Origin::New | Origin::AlignedNew) => {
                vec![replaced(FORMS.map(|form| format!("_Znwm{form}")))]
            }
            Some(Origin::NewArray | Origin::AlignedNewArray) => {
                vec![replaced(FORMS.map(|form| format!("_Znam{form}")))]
            }
        };
        Self::new(first, &finding.stacks.allocated)
    }

    fn new(mut steps: Vec<Step<'a>>, stack: &'a Stack) -> Self {
        steps.extend(stack.iter().map(recorded));
        let last = stack
            .last()
            .and_then(|frame| frame.symbol.as_deref())
            .map(plain);
        let calls = stack.iter().filter(|frame| !frame.inlined).count();
        let is_cut = calls >= DEFAULT_DEPTH && !matches!(last, Some("main" | "clone" | "start"));
        if !is_cut {
            steps.extend(
                [BELOW_MAIN, BELOW_MAIN, "_start"].map(|name| optional(in_library([name]))),
            );
        }
        Self {
            steps,
            entry: None,
            is_cut,
        }
    }
}

fn recorded(frame: &Frame) -> Step<'_> {
    let names = [&frame.symbol, &frame.function].map(|name| name.as_deref().unwrap_or("???"));
    let real = fs::canonicalize(&frame.module).unwrap_or_default();
    Step {
        functions: names.map(str::to_owned).into(),
        objects: vec![frame.module.clone(), real.display().to_string()],
        frame: Some(frame),
        // Whether the C library's debug information is installed differs between machines.
        is_optional: frame.inlined && runtime::is_c_library(&frame.module),
    }
}

fn replaced<'a>(names: impl IntoIterator<Item = impl Into<String>>) -> Step<'a> {
    Step {
        functions: names.into_iter().map(Into::into).collect(),
        objects: vec![REPLACEMENTS.to_owned()],
        frame: None,
        is_optional: false,
    }
}

fn in_library<'a>(names: impl IntoIterator<Item = impl Into<String>>) -> Step<'a> {
    Step {
        objects: vec![C_LIBRARY.to_owned()],
        ..replaced(names)
    }
}

fn optional(step: Step) -> Step {
    Step {
        is_optional: true,
        ..step
    }
}

fn release<'a>(call: Release) -> Step<'a> {
    const FORMS: [&str; 5] = [
        "",
        "m",
        "RKSt9nothrow_t",
        "St11align_val_t",
        "mSt11align_val_t",
    ];
    match call {
        Release::Free => replaced(["free"]),
        Release::Realloc => replaced(["realloc"]),
        Release::Delete | Release::AlignedDelete => {
            replaced(FORMS.map(|form| format!("_ZdlPv{form}")))
        }
        Release::DeleteArray | Release::AlignedDeleteArray => {
            replaced(FORMS.map(|form| format!("_ZdaPv{form}")))
        }
    }
}

/// kerf checks a call's arguments on the way in, and Valgrind notices further down.
fn library_call<'a>(name: &str) -> Vec<Step<'a>> {
    let mut steps = Vec::new();
    if name.contains("printf") || name.contains("puts") || name.ends_with("dup") {
        steps.push(optional(replaced(["strlen", "strnlen"])));
    }
    if name.contains("printf") {
        let formatters = ["__vfprintf_internal", "vfprintf", "__printf_buffer"];
        let wrappers = [
            "__vsnprintf_internal",
            "__vsprintf_internal",
            "__vasprintf_internal",
            "vsnprintf",
        ];
        steps.extend([in_library(formatters), in_library(wrappers)].map(optional));
    }
    let mut call = replaced([
        name.to_owned(),
        format!("__{name}_chk"),
        plain(name).to_owned(),
    ]);
    call.objects.push(C_LIBRARY.to_owned());
    steps.push(call);
    steps
}
