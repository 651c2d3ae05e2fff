//! Ranking call sites. A site is the program's own innermost frame, with a few of its callers.

use std::cmp::Reverse;

use indexmap::IndexMap;
use rustc_hash::FxBuildHasher;
use serde::Serialize;

use super::model::{Amount, Frame, FrameId, Profile, StackId};

const RUNTIME_MODULES: [&str; 5] = [
    "libc.so",
    "ld-linux",
    "libstdc++.so",
    "libc++.so",
    "libstd-",
];
const RUNTIME_FUNCTIONS: [&str; 10] = [
    "operator new",
    "kerf::api::",
    "kerf::exports::",
    "std::",
    "__gnu_cxx::",
    "alloc::",
    "core::",
    "hashbrown::",
    "__rust",
    "__rdl_",
];

pub fn is_runtime_module(path: &str) -> bool {
    let name = file_name(path);
    RUNTIME_MODULES.iter().any(|start| name.starts_with(start))
}

/// For inlined functions, whose names may come without their namespaces.
pub fn is_runtime_source(path: &str) -> bool {
    path.contains("/include/c++/")
        || path.starts_with("/rustc/")
        || crate::symbols::is_kerf_source(path)
}

pub fn is_runtime_function(name: &str) -> bool {
    let is_runtime = |name: &str| {
        RUNTIME_FUNCTIONS
            .iter()
            .any(|start| name.starts_with(start))
    };
    match name.strip_prefix('<') {
        // Rust's `<Type as Trait>::method`, where a type without a path is generic or built in.
        Some(rest) => match rest.split_once(" as ") {
            Some((owner, of)) if !owner.contains("::") => is_runtime(of),
            // Only the standard library has methods of its own on a built-in type.
            None if rest.starts_with(['[', '*']) || rest.starts_with("str>") => true,
            _ => is_runtime(rest),
        },
        // Only a template's name has a return type before it.
        None if name.contains('<') => is_runtime(&short_name(name)),
        None => name == "_start" || is_runtime(name),
    }
}

pub fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or_default()
}

/// What a frame is called where room is short. Generated code has no types in its names.
pub fn label(frame: &Frame) -> String {
    match frame.module.is_empty() {
        true => frame.name.clone(),
        false => short_name(&frame.name),
    }
}

/// The frame's file, as `show` puts it, and its line.
pub fn place(frame: &Frame, show: fn(&str) -> &str) -> Option<String> {
    let line = frame.line.map(|line| format!(":{line}"));
    Some(show(frame.file.as_ref()?).to_owned() + &line.unwrap_or_default())
}

/// A function's name without its return type, template arguments and parameters.
fn short_name(name: &str) -> String {
    let name = name
        .replace("(anonymous namespace)::", "")
        .replace("::<", "<");
    if name.starts_with('<') {
        return name;
    }
    let (mut short, mut depth) = (String::new(), 0_usize);
    let mut after_operator = None;
    for character in name.chars() {
        if short.ends_with("operator") {
            after_operator = Some(short.len());
        }
        let operator = after_operator.map(|at| &short[at..]);
        let spells_operator = depth == 0
            && operator.is_some_and(|sign| match character {
                '(' | ' ' => sign.is_empty(),
                _ => !sign.contains(|seen: char| seen.is_alphanumeric() || seen == ')'),
            });
        match character {
            _ if spells_operator => short.push(character),
            '<' | '(' => depth += 1,
            '>' | ')' => depth = depth.saturating_sub(1),
            _ if depth > 0 => {}
            _ => short.push(character),
        }
    }
    let short = short.replace(" const::", "::");
    let short = short.split(" [clone").next().unwrap_or_default();
    let short = short
        .trim_end_matches([' ', '&'])
        .trim_end_matches(" const");
    let function = &short[..short.find("operator").unwrap_or(short.len())];
    match &short[function.rfind(' ').map_or(0, |space| space + 1)..] {
        "" => name,
        short => short.to_owned(),
    }
}

/// The frames that are the program's own.
pub fn own<'a>(profile: &'a Profile, stack: &'a [FrameId]) -> impl Iterator<Item = FrameId> + 'a {
    (stack.iter().copied()).filter(|&frame| !profile.frame(frame).runtime)
}

#[derive(Serialize)]
pub struct Ranked {
    #[serde(flatten)]
    pub amount: Amount,
    pub function: String,
    /// The file and line, or else the module.
    pub place: String,
    /// The runtime's function that the site called, unless it called the allocator itself.
    pub through: Option<String>,
    pub callers: Vec<String>,
    #[serde(skip)]
    pub stacks: Vec<StackId>,
}

/// The `top` sites with the most bytes, or in a difference with the largest changes.
pub fn rank(
    profile: &Profile,
    amounts: impl Iterator<Item = (StackId, Amount)>,
    callers: usize,
    top: usize,
) -> Vec<Ranked> {
    let mut sites = IndexMap::<_, (Vec<StackId>, Amount), FxBuildHasher>::default();
    for (stack, amount) in amounts.filter(|(_, amount)| *amount != Amount::default()) {
        let mut frames = shown(profile, stack, callers).into_iter();
        let site = frames.next();
        let callers: Vec<_> = frames.map(|frame| &profile.frame(frame).name).collect();
        let (stacks, sum) = sites.entry((site, callers)).or_default();
        stacks.push(stack);
        *sum += amount;
    }
    let mut sites: Vec<_> = sites
        .into_values()
        .filter(|(_, sum)| *sum != Amount::default())
        .collect();
    sites.sort_by_key(|(_, amount)| Reverse(amount.bytes.unsigned_abs()));
    sites.truncate(top);
    (sites.into_iter())
        .map(|(stacks, amount)| describe(profile, stacks, amount, callers))
        .collect()
}

/// A stack's site and callers. One that never leaves the runtime is shown as it is.
fn shown(profile: &Profile, stack: StackId, callers: usize) -> Vec<FrameId> {
    let stack = profile.stack(stack);
    match own(profile, stack).take(callers + 1).collect::<Vec<_>>() {
        own if own.is_empty() => stack.iter().copied().take(callers + 1).collect(),
        own => own,
    }
}

/// The inner end of a stack, up to the last caller that its site is shown with.
pub fn as_far_as_shown(profile: &Profile, stack: StackId, callers: usize) -> &[FrameId] {
    let mut outward = profile.stack(stack).iter();
    for frame in shown(profile, stack, callers) {
        outward.find(|&&each| each == frame);
    }
    let frames = profile.stack(stack);
    &frames[..frames.len() - outward.len()]
}

fn describe(profile: &Profile, stacks: Vec<StackId>, amount: Amount, callers: usize) -> Ranked {
    let stack = stacks[0];
    let frames = shown(profile, stack, callers);
    let name = |frame: &FrameId| label(profile.frame(*frame));
    let site = frames.first();
    let called = profile
        .stack(stack)
        .iter()
        .take_while(|&frame| Some(frame) != site)
        .last();
    let place = site
        .map(|&site| profile.frame(site))
        .map(|site| match place(site, file_name) {
            Some(place) => place,
            _ if site.name.starts_with(file_name(&site.module)) => String::new(),
            _ => file_name(&site.module).to_owned(),
        });
    Ranked {
        amount,
        function: site.map_or("(no stack)".into(), name),
        place: place.unwrap_or_default(),
        through: called.map(name),
        callers: frames.iter().skip(1).map(name).collect(),
        stacks,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_lose_their_types() {
        for (name, short) in [
            ("main", "main"),
            ("lua+0x1f0", "lua+0x1f0"),
            (
                "app::Index::add(std::string const&, void (*)(int)) const",
                "app::Index::add",
            ),
            (
                "std::vector<int, std::allocator<int> > app::load<int>(char*)",
                "app::load",
            ),
            (
                "void std::vector<T>::_M_realloc_insert<T>(T&&)",
                "std::vector::_M_realloc_insert",
            ),
            ("(anonymous namespace)::fill(int) [clone .cold]", "fill"),
            ("operator new[](unsigned long)", "operator new[]"),
            ("Log::operator<<(char const*)", "Log::operator<<"),
            (
                "main::{lambda(int)#1}::operator()(int) const",
                "main::{lambda#1}::operator()",
            ),
            (
                "alloc::raw_vec::RawVec<T,A>::grow_one",
                "alloc::raw_vec::RawVec::grow_one",
            ),
            ("app::load::<alloc::string::String>", "app::load"),
            ("app::load::<u8>::{closure#0}", "app::load::{closure#0}"),
            (
                "<app::Row as core::clone::Clone>::clone",
                "<app::Row as core::clone::Clone>::clone",
            ),
        ] {
            assert_eq!(short_name(name), short);
        }
    }

    #[test]
    fn a_function_belongs_to_its_namespace_and_not_to_its_types() {
        for (name, runtime) in [
            (
                "void std::vector<app::Row>::_M_realloc_insert<app::Row>(app::Row&&)",
                true,
            ),
            ("std::vector<int> app::load<int>(char*)", false),
            ("<alloc::string::String as core::clone::Clone>::clone", true),
            ("<T as alloc::string::ToString>::to_string", true),
            ("<app::Row as core::clone::Clone>::clone", false),
            ("<alloc::raw_vec::RawVec<app::Row>>::grow_one", true),
            ("<[app::Row]>::to_vec", true),
            ("<str>::to_lowercase", true),
            ("<app::Table<alloc::string::String>>::insert", false),
            ("allocate_rows", false),
            ("_start_server", false),
        ] {
            assert_eq!(is_runtime_function(name), runtime, "{name}");
        }
    }
}
