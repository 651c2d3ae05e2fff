//! Turning one process's recorded stacks into named ones, and saying why some frames have no name.

use std::rc::Rc;
use std::time::{Duration, UNIX_EPOCH};

use indexmap::IndexSet;
use kerf_records::{Frame as Call, Module};
use rustc_hash::FxHashMap;

use super::generated::{self, PerfMap};
use super::logbook::Contents;
use super::model::{Frame, FrameId, Profile, StackId};
use super::sites;
use crate::processes::{DELETED, Process};
use crate::symbols::Symbolizer;

/// A file's time comes from a coarser clock than a logbook's.
const CLOCK_SLACK: Duration = Duration::from_millis(20);

const IDLE_LIMIT: Duration = Duration::from_secs(10);

const NO_PERF_MAP: &str = "generated code has no names, for want of /tmp/perf-PID.map: run Python \
    with -X perf, Node with --perf-basic-prof, or Java with -XX:+DumpPerfMapAtExit";

/// Naming frames is most of the command's work, so it does no more than its outputs show.
#[derive(Clone, Copy)]
pub enum Detail {
    Whole,
    /// Each stack's site, and this many callers.
    Callers(usize),
}

pub struct Namer {
    pub detail: Detail,
    lines: Symbolizer,
    names: Symbolizer,
}

/// One process's stacks, as far as they have been named.
#[derive(Default)]
pub struct Named {
    /// By site.
    pub stacks: Vec<StackId>,
    /// What kept frames from being named.
    pub complaints: IndexSet<String>,
    known: FxHashMap<Call, Vec<FrameId>>,
}

/// What holds for one process only.
struct Context<'a> {
    modules: &'a [Option<Module>],
    perf_map: PerfMap,
    named: &'a mut Named,
}

impl Namer {
    pub fn new(detail: Detail) -> Self {
        Self {
            detail,
            lines: Symbolizer::new(),
            names: Symbolizer::reading_dwarf(false),
        }
    }

    /// Debugging information is large, and a service's memory limit covers this process too.
    pub fn tidy(&mut self) {
        if self.lines.close_idle(IDLE_LIMIT) | self.names.close_idle(IDLE_LIMIT) {
            // SAFETY: the call has no preconditions.
            unsafe { libc::malloc_trim(0) };
        }
    }

    /// Adds the stacks of `contents`, which was read from where `named` ends.
    pub fn name(
        &mut self,
        profile: &mut Profile,
        named: &mut Named,
        contents: &Contents,
        running: Option<Process>,
    ) {
        let generated = (contents.sites.iter().skip(named.stacks.len()))
            .zip(&contents.stacks)
            .filter(|(_, calls)| has_generated_code(calls))
            .map(|(site, _)| site.allocated.bytes)
            .reduce(u64::saturating_add);
        let mut context = Context {
            modules: &contents.bookmark.modules,
            perf_map: generated
                .map_or_else(PerfMap::default, |_| perf_map(contents, running.as_ref())),
            named,
        };
        // Many a C program has a regular expression or a callback in generated code.
        if context.perf_map.is_empty()
            && generated > Some(contents.header.total.allocated.bytes / 20)
        {
            context.named.complaints.insert(NO_PERF_MAP.into());
        }
        let running = running.map(Rc::new);
        self.lines.look_through(running.clone());
        self.names.look_through(running);
        for calls in &contents.stacks {
            let stack = self.stack(profile, calls, &mut context);
            context.named.stacks.push(stack);
        }
    }

    fn stack(&mut self, profile: &mut Profile, calls: &[Call], context: &mut Context) -> StackId {
        let mut frames = Vec::new();
        for call in calls {
            if !context.named.known.contains_key(call) {
                let named = self.frames(*call, context).into_iter();
                let named = named.map(|frame| profile.add_frame(frame)).collect();
                context.named.known.insert(*call, named);
            }
            frames.extend_from_slice(&context.named.known[call]);
            let enough = match self.detail {
                Detail::Whole => false,
                Detail::Callers(callers) => sites::own(profile, &frames).count() > callers,
            };
            let is_main = |&last| call.module().is_some() && profile.frame(last).name == "main";
            if enough || frames.last().is_some_and(is_main) {
                break;
            }
        }
        profile.add_stack(frames)
    }

    fn frames(&mut self, call: Call, context: &mut Context) -> Vec<Frame> {
        let module = (call.module()).and_then(|index| context.modules.get(index)?.as_ref());
        if module.is_none()
            && let Some(frame) = context.perf_map.frame(call.address())
        {
            return vec![frame];
        }
        // Once the script's functions have names, the interpreter only allocates on their behalf.
        let is_scripted = !context.perf_map.is_empty();
        let in_runtime = module.map_or(is_scripted, |module| {
            sites::is_runtime_module(&module.path)
                || is_scripted && generated::is_engine(&module.path)
        });
        let symbolizer = match self.detail {
            Detail::Callers(_) if in_runtime => &mut self.names,
            _ => &mut self.lines,
        };
        let locations = symbolizer.stack([(module, call.address())]);
        if let Some(module) = module
            && let Some(loss) = symbolizer.loss(module)
        {
            let path = module.path.trim_end_matches(DELETED);
            (context.named.complaints)
                .insert(format!("the frames in {path} have no names: {loss}"));
        }
        let frames = locations.into_iter().map(|location| {
            let name = location.name();
            Frame {
                runtime: in_runtime
                    || sites::is_runtime_function(&name)
                    || (location.file.as_deref()).is_some_and(sites::is_runtime_source),
                name,
                file: location.file.clone(),
                line: location.line,
                module: location.module.clone(),
            }
        });
        frames.collect()
    }
}

pub fn has_generated_code(calls: &[Call]) -> bool {
    calls.iter().any(|call| call.module().is_none())
}

/// A forked child also runs code that was generated before it was born.
fn perf_map(contents: &Contents, running: Option<&Process>) -> PerfMap {
    let header = &contents.header;
    let loaded = UNIX_EPOCH + Duration::from_millis(header.loaded).saturating_sub(CLOCK_SLACK);
    let mut map = PerfMap::default();
    for pid in IndexSet::from([header.loaded_by, header.pid]) {
        let path = std::path::PathBuf::from(format!("/tmp/perf-{pid}.map"));
        map.read(
            &running.map_or(path.clone(), |own| own.resolve(&path)),
            loaded,
        );
    }
    map
}
