//! What the command's tests share. They use the libraries that `make` leaves in build/.

pub mod browser;
pub mod cases;
pub mod profiles;
pub mod talk;

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .ancestors()
        .nth(2)
        .unwrap()
}

pub fn build_folder() -> PathBuf {
    repository().join("build")
}

pub fn kerf() -> Command {
    let mut kerf = Command::new(env!("CARGO_BIN_EXE_kerf"));
    kerf.env("KERF_LIBRARY_DIR", build_folder());
    kerf
}

/// Compiles a C or C++ file from tests/programs into `folder`.
pub fn compile(folder: &Path, source: &str, flags: &[&str]) -> PathBuf {
    let source = repository().join("tools/cli/tests/programs").join(source);
    let program = folder.join(source.file_stem().unwrap());
    let is_c = source.extension().unwrap() == "c";
    succeed(
        Command::new(if is_c { "cc" } else { "c++" })
            .args([
                "-g",
                "-fno-builtin",
                "-pthread",
                "-Wall",
                "-Wextra",
                "-Werror",
            ])
            .arg(&source)
            .arg("-o")
            .arg(&program)
            .args(flags),
    );
    program
}

/// What a command that has ended left behind.
#[derive(Debug)]
pub struct Ended {
    pub status: std::process::ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ended {
    fn from(output: Output) -> Self {
        Self {
            status: output.status,
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
        }
    }
}

pub fn run(command: &mut Command) -> Ended {
    command.output().unwrap().into()
}

#[track_caller]
pub fn succeed(command: &mut Command) -> Ended {
    let ended = run(command);
    assert!(ended.status.success(), "{command:?}: {ended:#?}");
    ended
}

/// Checks that `command` exits with `code` and that its message holds `reason`.
#[track_caller]
pub fn refused(command: &mut Command, code: i32, reason: &str) {
    let ended = run(command);
    assert_eq!(ended.status.code(), Some(code), "{ended:#?}");
    assert!(ended.stderr.contains(reason), "{ended:#?}");
}

pub fn read_json(path: &Path) -> serde_json::Value {
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

/// Each C or C++ block of a page in docs/, saved in `folder`, with the text block that follows it.
pub fn examples(folder: &Path, page: &str) -> Vec<(PathBuf, String)> {
    let page = std::fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let fenced = page.split("```").skip(1).step_by(2);
    let blocks: Vec<_> = fenced
        .map(|block| block.split_once('\n').unwrap())
        .collect();
    let pairs = blocks.array_windows().enumerate();
    let examples = pairs.filter(|(_, [(language, _), _])| ["c", "cpp"].contains(language));
    examples
        .map(|(index, [(language, code), (kind, output)])| {
            assert_eq!(*kind, "text", "no output follows:\n{code}");
            let source = folder.join(format!("example{index}.{language}"));
            std::fs::write(&source, code).unwrap();
            (source, output.to_string())
        })
        .collect()
}
