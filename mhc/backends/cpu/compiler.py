"""The host's C++ compiler: finding it, running it, and the key of what it would build."""

import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mhc.backends.interface import UnavailableError

OPTIONS = ("-std=c++17", "-O2", "-fPIC", "-ffp-contract=fast", "-fno-math-errno", "-fno-exceptions")
# Left out of the user's flags. The kernels rely on NaN and on exact rounding, and a library linked with some of
# these makes the whole process flush denormals.
FAST_MATHS = re.compile(
    r"-(Ofast|mdaz-ftz|mrecip.*|mpc\d+|ffp-model=.*|fp-model.*|fdenormal-fp-math.*|fno-(signed-zeros|honor-\w+)"
    r"|f(fast-math|unsafe-math-optimizations|associative-math|reciprocal-math|finite-math-only|approx-func"
    r"|single-precision-constant))"
)
# Flags that change what the compiler says, dumps or adds for a debugger, but not the code.
OUTPUT_ONLY = re.compile(
    r"-(v|H|w|Q|g\d?|ggdb\d?|gdwarf.*|W(?![alp],).*|R.*|-?save-temps.*|-verbose"
    r"|f(dump-|opt-info|diagnostics-|time-report|time-trace|mem-report|verbose-asm|(debug|file)-prefix-map).*)"
)


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]
    options: tuple[str, ...]
    version: str
    target: str  # its predefined macros under these options, which list the CPU's features

    def key(self, sources: Sequence[Path], defines: Sequence[str]) -> str:
        """A SHA-256 of all that decides the built code, and of nothing else, such as where files lie."""
        facts = {
            "source": {path.name: path.read_text(encoding="utf-8") for path in sources},
            "options": [*_affecting_code(self.options), *defines],
            "compiler": self.version,
            "platform": [platform.system(), platform.machine(), *platform.libc_ver()],
            "cpu": self.target,
            "tag": os.environ.get("MHC_CACHE_TAG", ""),
        }
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()

    def build(self, source: Path, defines: Sequence[str], library: Path) -> None:
        _run([*self.command, *self.options, *defines, "-shared", str(source), "-o", str(library)])


def find_compiler() -> Compiler:
    """`CXX` or the usual compiler, with `CXXFLAGS`, tuned for this CPU and with OpenMP if it can."""
    if os.name != "posix":
        raise UnavailableError("its kernels build only on Linux, macOS and other POSIX systems")
    try:
        named, flags = (shlex.split(os.environ.get(name, "")) for name in ("CXX", "CXXFLAGS"))
    except ValueError as error:
        raise UnavailableError(f"CXX or CXXFLAGS cannot be split into words: {error}") from error
    words = named or [name for name in ("c++", "g++", "clang++") if shutil.which(name)][:1]
    if not words:
        raise UnavailableError("no C++ compiler was found: install g++ or clang++, or set CXX")
    # CXX may hold a launcher before the compiler, and flags after it.
    first_flag = next((i for i, word in enumerate(words) if word.startswith("-")), len(words))
    command, flags = words[:first_flag], [*words[first_flag:], *flags]
    flags = [flag for flag in flags if not FAST_MATHS.fullmatch(flag)]

    version = _run([*command, "--version"]).partition("\n")[0]
    tuning = next(([flag] for flag in ("-march=native", "-mcpu=native") if _accepts(command, flag)), [])
    options = [*OPTIONS, *tuning, *(["-fopenmp"] if _accepts(command, "-fopenmp") else []), *flags]
    macros = _run([*command, *_affecting_code(options), "-dM", "-E", "-x", "c++", "-"])
    return Compiler(tuple(command), tuple(options), version, "\n".join(sorted(macros.splitlines())))


def _affecting_code(options: Sequence[str]) -> list[str]:
    return [option for option in options if not OUTPUT_ONLY.fullmatch(option)]


def _accepts(command: Sequence[str], flag: str) -> bool:
    """Linking too, since Clang takes -fopenmp without having the runtime."""
    with tempfile.TemporaryDirectory() as folder:
        probe = [*command, flag, "-shared", "-x", "c++", "-", "-o", f"{folder}/probe.so"]
        return subprocess.run(probe, input=b"", capture_output=True, check=False).returncode == 0


def _run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, input="", capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise UnavailableError(f"the compiler {command[0]!r} cannot run ({error.strerror}): check CXX") from error
    if done.returncode:
        said = done.stderr.strip()[-1000:] or "it printed nothing"
        raise UnavailableError(f"the compiler {command[0]!r} failed with status {done.returncode}: {said}")
    return done.stdout
