"""The allocators under test, the ways to put one into a program, and the proof that each way took."""

import json
import re
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from toolchain import CACHE, HERE, ROOT, compiled, fail, output_of, progress

PEERS = ["mimalloc", "snmalloc", "tcmalloc", "jemalloc"]
PEERS_FOLDER = CACHE / "peers"
OWNER_PROBE = HERE / "owner.c"


@dataclass(frozen=True)
class Contender:
    name: str
    version: str
    library: Path | None = None  # None for glibc

    @property
    def preload(self) -> str:
        return str(self.library or "")

    def linked_shared(self, source: Path) -> str:
        if not self.library:
            return compiled(source)
        # The loader looks for the library's soname, which need not be its file's name.
        soname = re.search(r"SONAME\s+(\S+)", output_of("objdump", "-p", self.library))
        alias = CACHE / "sonames" / self.name / (soname[1] if soname else self.library.name)
        alias.parent.mkdir(parents=True, exist_ok=True)
        alias.unlink(missing_ok=True)
        alias.symlink_to(self.library)
        flags = ("-Wl,--no-as-needed", str(alias), f"-Wl,-rpath,{alias.parent}")
        prove_serves_malloc(self.library, compiled(OWNER_PROBE, *flags))
        return compiled(source, *flags)

    def linked_static(self, source: Path) -> str | None:
        """None unless an archive lies beside the library."""
        if not self.library:
            return compiled(source, "-static")
        archive = self.library.with_suffix(".a")
        if not archive.exists():
            return None
        return holding_malloc(compiled(source, str(archive), "-Wl,--as-needed", "-lstdc++", "-lm", library=archive))

    def as_global_allocator(self, source: Path) -> str | None:
        """This tree's kerf is `kerf::Kerf`; a peer is linked in under `System`. None for any other library."""
        if not self.library:
            return compiled(source)
        if is_ours(self.library):
            *dependencies, crate = kerf_crates()
            folders = sorted({f"-Ldependency={each.parent}" for each in dependencies})
            return compiled(source, "--cfg=kerf", f"--extern=kerf={crate}", *folders, library=crate)
        if self.library.parent != PEERS_FOLDER.resolve():
            return None
        archive = self.library.with_suffix(".a")
        flags = (f"-L{archive.parent}", f"-lstatic:+verbatim={archive.name}", "-lstdc++")
        return holding_malloc(compiled(source, *flags, library=archive))


@cache
def kerf_crates() -> list[Path]:
    """What Cargo built, in order, so that kerf is the last."""
    progress("building the kerf crate")
    target = ROOT / "target" / "bench"
    options = ["--lib", "--release", "--no-default-features", "--package=kerf-malloc", f"--target-dir={target}"]
    output = output_of("cargo", "rustc", "--message-format=json", f"--manifest-path={ROOT / 'Cargo.toml'}", *options)
    messages = map(json.loads, output.splitlines())
    return [Path(message["filenames"][0]) for message in messages if message["reason"] == "compiler-artifact"]


def holding_malloc(program: str) -> str:
    if not re.search(r" [TWi] malloc$", output_of("nm", program), re.MULTILINE):
        fail(f"{program} did not take malloc from its archive")
    return program


def prove_serves_malloc(library: Path, *probe: str) -> None:
    # The loader only warns about a bad preload, and the run would then time glibc.
    owner = output_of(*probe)
    if Path(owner).resolve() != library:
        fail(f"{library} does not serve malloc when it is loaded: {owner} does")


def preloaded(name: str, version: str, path: Path) -> Contender:
    library = path.resolve()
    if not library.is_file():
        fail(f"{name}: there is no library at {path}")
    prove_serves_malloc(library, "env", f"LD_PRELOAD={library}", compiled(OWNER_PROBE))
    return Contender(name, version, library)


def c_library() -> Path:
    return Path(output_of("cc", "-print-file-name=libc.so.6")).resolve()


def glibc() -> Contender:
    return Contender("glibc", output_of("getconf", "GNU_LIBC_VERSION").split()[-1])


def peer(name: str) -> Contender:
    version = PEERS_FOLDER / f"{name}.version"
    if not version.exists():
        progress(f"building {name} into {PEERS_FOLDER}")
        if subprocess.call([HERE / "peers.sh", PEERS_FOLDER, name]):
            fail(f"could not build {name}")
    return preloaded(name, version.read_text().strip(), PEERS_FOLDER / f"{name}.so")


def given(name: str, path: Path) -> Contender:
    """A library from the command line. Only this tree's has a version that can be known."""
    version = (
        re.search(r'^version = "(.+)"', (ROOT / "Cargo.toml").read_text(), re.MULTILINE) if is_ours(path) else None
    )
    return preloaded(name, version[1] if version else path.name, path)


def is_ours(library: Path) -> bool:
    return library.resolve().parent == (ROOT / "build").resolve()
