//! Turning recorded addresses into functions, files and lines.

mod files;
mod locals;
pub mod variables;

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use blazesym::symbolize::source::{Elf, Source};
use blazesym::symbolize::{self, CodeInfo, Input};
use kerf_records::{Module, Stacks};
use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::processes::Process;
use files::Loss;

pub type Frame = Rc<Location>;

/// One call, or one function inlined into it.
#[derive(Serialize, Default, PartialEq, Eq, Hash)]
pub struct Location {
    /// Demangled.
    pub function: Option<String>,
    /// The name as the linker knows it.
    #[serde(skip)]
    pub symbol: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// Empty for generated code.
    pub module: String,
    pub offset: u64,
    pub inlined: bool,
}

impl Location {
    /// The function, or else the place in the module.
    pub fn name(&self) -> String {
        let place = || format!("{}+{:#x}", self.module_name(), self.offset);
        self.function.clone().unwrap_or_else(place)
    }

    pub fn module_name(&self) -> &str {
        self.module.rsplit('/').next().unwrap_or_default()
    }
}

/// Opens a module when one of its addresses is first asked for, and remembers every answer.
pub struct Symbolizer {
    read_dwarf: bool,
    modules: FxHashMap<Module, Known>,
    process: Option<Rc<Process>>,
}

#[derive(Default)]
struct Known {
    /// With an engine of its own, for two modules may have had the same path.
    file: Option<Result<(PathBuf, symbolize::Symbolizer), Loss>>,
    used: Option<Instant>,
    frames: FxHashMap<u64, Vec<Frame>>,
}

impl Symbolizer {
    /// With files, lines and inlined frames, from separate debug files too.
    pub fn new() -> Self {
        Self::reading_dwarf(true)
    }

    /// Function names from symbol tables alone, which is much faster.
    pub fn reading_dwarf(read_dwarf: bool) -> Self {
        Self {
            read_dwarf,
            modules: FxHashMap::default(),
            process: None,
        }
    }

    /// Says which running process the next addresses are from. It may still hold a deleted file.
    pub fn look_through(&mut self, process: Option<Rc<Process>>) {
        if process.is_some() {
            self.modules
                .retain(|_, known| !matches!(known.file, Some(Err(_))));
        }
        self.process = process;
    }

    /// Closes the files that have not been needed for so long, and says whether there were any.
    pub fn close_idle(&mut self, limit: Duration) -> bool {
        let is_idle = |known: &&mut Known| known.used.is_some_and(|used| used.elapsed() > limit);
        let idle = self.modules.values_mut().filter(is_idle);
        idle.filter_map(|known| known.file.take_if(|file| file.is_ok()))
            .count()
            > 0
    }

    /// Why the file of a module that has been asked about could not be used.
    pub fn loss(&self, module: &Module) -> Option<&'static str> {
        let loss = self.modules.get(module)?.file.as_ref()?.as_ref().err()?;
        // The kernel's own code has no file to lose.
        module.path.starts_with('/').then(|| loss.describe())
    }

    /// Every stack of a record, by index.
    pub fn resolve(&mut self, stacks: &Stacks) -> Vec<Vec<Frame>> {
        let resolve = |frames: &Vec<kerf_records::Frame>| {
            self.stack(frames.iter().map(|frame| {
                let module = frame.module().and_then(|index| stacks.modules.get(index));
                (module, frame.address())
            }))
        };
        stacks.frames.iter().map(resolve).collect()
    }

    /// One stack, innermost first, ending at `main` if that is on it.
    pub fn stack<'a>(
        &mut self,
        calls: impl IntoIterator<Item = (Option<&'a Module>, u64)>,
    ) -> Vec<Frame> {
        let mut stack = Vec::new();
        for (module, offset) in calls {
            match module {
                Some(module) => stack.extend_from_slice(self.frames(module, offset)),
                None => stack.push(Rc::new(Location {
                    offset,
                    ..Location::default()
                })),
            }
            if stack.last().and_then(|frame| frame.symbol.as_deref()) == Some("main") {
                break;
            }
        }
        stack
    }

    /// The frames at one address: at least one, innermost first.
    pub fn frames(&mut self, module: &Module, offset: u64) -> &[Frame] {
        if !self.modules.contains_key(module) {
            self.modules.insert(module.clone(), Known::default());
        }
        let known = self.modules.get_mut(module).expect("inserted above");
        known.frames.entry(offset).or_insert_with(|| {
            known.used = Some(Instant::now());
            let file = known.file.get_or_insert_with(|| {
                let path = files::locate(module, self.process.as_deref())?;
                let engine = symbolize::Symbolizer::builder()
                    .enable_auto_reload(false)
                    .enable_demangling(false);
                Ok((path, engine.build()))
            });
            let frame = |name: Option<&str>, code: Option<&CodeInfo>, inlined| {
                // A symbol table may spell out the version, as in `fopen@@GLIBC_2.2.5`.
                let name = name.and_then(|name| name.split('@').next());
                Rc::new(Location {
                    function: name.map(demangle),
                    symbol: name.map(str::to_owned),
                    file: code.map(|code| code.to_path().display().to_string()),
                    line: code.and_then(|code| code.line),
                    module: module.path.clone(),
                    offset,
                    inlined,
                })
            };
            let look_up = |read_dwarf| {
                let (path, engine) = file.as_ref().ok()?;
                let mut file = Elf::new(path);
                file.debug_syms = read_dwarf;
                let (source, offset) = (Source::Elf(file), Input::VirtOffset(offset));
                engine.symbolize_single(&source, offset).ok()?.into_sym()
            };
            let Some(outer) = look_up(self.read_dwarf) else {
                return vec![frame(None, None, false)];
            };
            // GCC's DWARF has only the bare name of a C++ function with internal linkage.
            let file = outer.code_info.as_ref().map(|code| Path::new(&*code.file));
            let may_be_bare = !outer.name.starts_with("_Z")
                && file
                    .and_then(Path::extension)
                    .is_some_and(|end| end != "c" && end != "S");
            let symbol = may_be_bare.then(|| look_up(false)).flatten();
            let mangled = symbol.filter(|symbol| symbol.name.starts_with("_Z"));
            let name = &mangled.as_ref().unwrap_or(&outer).name;
            let inner = outer.inlined.iter().rev();
            inner
                .map(|inner| frame(Some(&inner.name), inner.code_info.as_ref(), true))
                .chain([frame(Some(name), outer.code_info.as_deref(), false)])
                .collect()
        })
    }
}

/// Whether a source file is one through which a program's own copy of kerf calls a tool.
pub fn is_kerf_source(path: &str) -> bool {
    const FILES: [&str; 4] = [
        "/src/api/forward.rs",
        "/src/api/rust.rs",
        "/src/api/c.rs",
        "/src/exports/glibc.rs",
    ];
    FILES.iter().any(|file| path.ends_with(file))
}

pub fn demangle(symbol: &str) -> String {
    if let Ok(rust) = rustc_demangle::try_demangle(symbol) {
        return format!("{rust:#}");
    }
    // A plain name such as `f` would otherwise be read as a type.
    let cpp = symbol.starts_with("_Z").then(|| {
        let parsed = cpp_demangle::Symbol::new(symbol).ok()?;
        parsed.demangle().ok()
    });
    cpp.flatten().unwrap_or_else(|| symbol.to_owned())
}
