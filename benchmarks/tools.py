"""Finds or builds what each client needs: the baseline revision, the floor's library, s5cmd."""

import compileall
import importlib.util
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from benchmarks import isolation
from benchmarks.clients import CLIENTS
from benchmarks.job import Missing

ROOT = Path(__file__).resolve().parent.parent
RELEASED = "619bf2c"


class Tools:
    """Builds each thing at its first use, in a folder that `close` removes."""

    def __init__(self, baseline: str = RELEASED) -> None:
        self._baseline = baseline
        self._temporary = tempfile.TemporaryDirectory(prefix="warmfs-bench-")
        self._folder = Path(self._temporary.name).resolve()
        self._found: dict[str, str | None] = {}

    def close(self) -> None:
        self._temporary.cleanup()
        if sys.pycache_prefix:
            shutil.rmtree(f"{sys.pycache_prefix}{self._folder}", ignore_errors=True)

    def find(self, client: str) -> str | None:
        """The client's `Job.tool`. Raises `Missing` if the client cannot run here."""
        if client not in self._found:
            kind = CLIENTS[client]
            if absent := [name for name in kind.modules if not importlib.util.find_spec(name)]:
                raise Missing(f"{' and '.join(absent)} not installed")
            if kind.native:
                isolation.require()
            finders = {
                "warmfs": lambda: _compiled(ROOT),
                "released": self._build_baseline,
                "floor": self._build_floor,
                "s5cmd": lambda: _program("s5cmd"),
            }
            self._found[client] = finders[client]() if client in finders else None
        return self._found[client]

    def _build_baseline(self) -> str:
        """Unpack the revision's own wheel, which has its entry points and any extension module."""
        source, installed = self._folder / "source", self._folder / "released"
        archive = self._folder / "source.tar"
        _run([_program("git"), "archive", "-o", archive, "--end-of-options", self._baseline], ROOT)
        source.mkdir(exist_ok=True)
        _run(["tar", "xf", archive], source)
        project = tomllib.loads((source / "pyproject.toml").read_text())
        build = f"import {project['build-system']['build-backend']} as b; b.build_wheel('dist')"
        _run([sys.executable, "-P", "-c", build], source)
        shutil.unpack_archive(next(source.glob("dist/*.whl")), installed, "zip")
        return _compiled(installed)

    def _build_floor(self) -> str:
        source, library = ROOT / "benchmarks/clients/floor.c", self._folder / "floor.so"
        _run([_program("cc"), "-O2", "-shared", "-fPIC", source, "-ldl", "-o", library], ROOT)
        return str(library)


def _compiled(folder: Path) -> str:
    """warmfs imports lazily, and would otherwise compile modules on the clock of its first run."""
    compileall.compile_dir(folder / "warmfs", quiet=1)
    return str(folder)


def _program(name: str) -> str:
    if not (found := shutil.which(name)):
        raise Missing(f"{name} is not on the PATH")
    return found


def _run(command: list[Any], folder: Path) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        reason = done.stderr.strip().rpartition("\n")[2]
        raise Missing(f"{Path(command[0]).name} failed: {reason}")
