//! Names for generated code, from the /tmp/perf-PID.map that a language's runtime writes for `perf`.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::SystemTime;

use rangemap::RangeMap;

use super::model::Frame;
use super::sites;

/// How the files of the runtimes themselves start.
const ENGINES: [&str; 9] = [
    "python",
    "libpython",
    "node",
    "libnode",
    "libjvm.so",
    "libjava.so",
    "libjli.so",
    "libnio.so",
    "libzip.so",
];
/// V8's kinds of code that have a JavaScript function behind them, and the marks of its tiers.
const V8_FUNCTIONS: [&str; 6] = [
    "JS",
    "LazyCompile",
    "Function",
    "InterpretedFunction",
    "Script",
    "Eval",
];
const V8_TIERS: [char; 5] = ['~', '^', '+', '*', '\''];
const V8_OWN: [&str; 4] = ["Builtin", "BytecodeHandler", "Stub", "Handler"];
const JAVA_OWN: [&str; 3] = ["java.", "jdk.", "sun."];

#[derive(Default)]
pub struct PerfMap(RangeMap<u64, String>);

impl PerfMap {
    /// Adds a file, unless it is so old that an earlier process with the same ID left it.
    pub fn read(&mut self, path: &Path, not_before: SystemTime) {
        let read = || {
            // Anyone may have put a pipe there.
            let mut options = File::options();
            let options = options
                .read(true)
                .custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW);
            let mut file = options.open(path).ok()?;
            let about = file.metadata().ok()?;
            (about.is_file() && about.modified().ok()? >= not_before).then_some(())?;
            let mut bytes = Vec::new();
            file.read_to_end(&mut bytes).ok().map(|_| bytes)
        };
        self.add(&String::from_utf8_lossy(&read().unwrap_or_default()));
    }

    /// Where addresses have been used again, the later line holds.
    fn add(&mut self, text: &str) {
        let number = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).ok();
        self.0.extend(text.lines().filter_map(|line| {
            let (start, rest) = line.split_once(' ')?;
            let (len, name) = rest.split_once(' ')?;
            let start = number(start)?;
            let range = start..start.checked_add(number(len)?)?;
            (!range.is_empty()).then(|| (range, name.to_owned()))
        }));
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn frame(&self, address: u64) -> Option<Frame> {
        let symbol = self.0.get(&address)?;
        let known = python(symbol)
            .or_else(|| v8(symbol))
            .or_else(|| java(symbol));
        Some(known.unwrap_or_else(|| frame(symbol, false)))
    }
}

pub fn is_engine(module: &str) -> bool {
    let name = sites::file_name(module);
    ENGINES.iter().any(|start| name.starts_with(start))
}

fn frame(name: &str, runtime: bool) -> Frame {
    Frame {
        name: name.to_owned(),
        file: None,
        line: None,
        module: String::new(),
        runtime,
    }
}

/// `py::Cache.put:/srv/app.py`
fn python(symbol: &str) -> Option<Frame> {
    let (name, file) = symbol.strip_prefix("py::")?.split_once(':')?;
    Some(Frame {
        file: Some(file.to_owned()),
        ..frame(name, false)
    })
}

/// `JS:*put /srv/app.js:12:3`, which is the same function in every tier.
fn v8(symbol: &str) -> Option<Frame> {
    let (kind, rest) = symbol.split_once(':')?;
    if V8_OWN.contains(&kind) {
        return Some(frame(symbol, true));
    }
    V8_FUNCTIONS.contains(&kind).then_some(())?;
    let rest = rest.trim_start_matches(V8_TIERS);
    let (name, place) = match rest.find(" /").or_else(|| rest.find(" file:")) {
        Some(at) => rest.split_at(at),
        None => rest.rsplit_once(' ').unwrap_or((rest, "")),
    };
    let mut parts = place.trim_start().rsplitn(3, ':').skip(1);
    let line = parts.next().and_then(|line| line.parse().ok());
    let file = parts.next().map(str::to_owned);
    let name = if name.is_empty() { "(anonymous)" } else { name };
    let runtime = file.as_ref().is_some_and(|file| file.starts_with("node:"));
    Some(Frame {
        file,
        line,
        ..frame(name, runtime)
    })
}

/// `void app.Cache.put(int)`, or one of HotSpot's own pieces.
fn java(symbol: &str) -> Option<Frame> {
    if symbol == "Interpreter" || symbol.starts_with("StubRoutines") {
        return Some(frame(symbol, true));
    }
    let (_, name) = symbol
        .strip_suffix(')')?
        .split_once('(')?
        .0
        .split_once(' ')?;
    let runtime = JAVA_OWN.iter().any(|start| name.starts_with(start));
    name.contains('.').then(|| frame(name, runtime))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_runtimes_names_are_read() {
        for (symbol, name, file, line, runtime) in [
            (
                "py::f.<locals>.g:/a b/c.py",
                "f.<locals>.g",
                Some("/a b/c.py"),
                None,
                false,
            ),
            (
                "JS:*get size /a b/c.js:12:3",
                "get size",
                Some("/a b/c.js"),
                Some(12),
                false,
            ),
            (
                "JS:~ file:///c.mjs:1:1",
                "(anonymous)",
                Some("file:///c.mjs"),
                Some(1),
                false,
            ),
            (
                "LazyCompile:^alloc node:buffer:389:30",
                "alloc",
                Some("node:buffer"),
                Some(389),
                true,
            ),
            ("Builtin:JSEntry", "Builtin:JSEntry", None, None, true),
            (
                "void app.Cache.put(int, long)",
                "app.Cache.put",
                None,
                None,
                false,
            ),
            (
                "long jdk.internal.misc.Unsafe.allocateMemory0(long)",
                "jdk.internal.misc.Unsafe.allocateMemory0",
                None,
                None,
                true,
            ),
            ("StubRoutines (1)", "StubRoutines (1)", None, None, true),
            ("TRACE_3::x.lua:7", "TRACE_3::x.lua:7", None, None, false),
        ] {
            let mut map = PerfMap::default();
            map.add(&format!("0x0000000000001000 0x10 {symbol}\r\n"));
            let found = map.frame(0x100f).unwrap();
            assert_eq!(
                (
                    &*found.name,
                    found.file.as_deref(),
                    found.line,
                    found.runtime
                ),
                (name, file, line, runtime)
            );
        }
    }

    #[test]
    fn later_code_takes_the_place_of_earlier_and_bad_lines_are_passed_over() {
        let mut map = PerfMap::default();
        map.add("100 100 old\nnonsense\n180 0 empty\nffffffffffffffff 2 wraps\n140 20 new\n200 1");
        let names =
            [0xff, 0x100, 0x140, 0x180, 0x200].map(|at| map.frame(at).map(|found| found.name));
        assert_eq!(
            names.map(Option::unwrap_or_default),
            ["", "old", "new", "old", ""]
        );
    }
}
