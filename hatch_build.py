"""Compiles the C extension: as hatchling's build hook, or in place with `python hatch_build.py`.

`CC`, `CFLAGS`, `LDFLAGS` and macOS's `ARCHFLAGS` are honoured. A wheel is still built if the
compiler is missing or fails, and warmfs then runs on pycurl's callbacks.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).parent
EXTENSION = "warmfs/_util/_native.abi3.so"


def compile_extension(output: Path) -> None:
    # Python's own compiler may be a cross compiler that exists only where Python was built.
    compiler = shlex.split(os.environ.get("CC") or shutil.which("cc") or "gcc")
    linking = (
        ["-bundle", "-undefined", "dynamic_lookup"] if sys.platform == "darwin" else ["-shared"]
    )
    includes = {sysconfig.get_path("include"), sysconfig.get_path("platinclude")}
    subprocess.run(
        [
            *compiler,
            *("-std=gnu11", "-O2", "-fPIC", "-fvisibility=hidden", "-pthread", *linking),
            *(f"-I{folder}" for folder in includes),
            *shlex.split(os.environ.get("ARCHFLAGS", "")),
            *shlex.split(os.environ.get("CFLAGS", "")),
            *sorted(map(str, (ROOT / "warmfs/_util/csrc").glob("*.c"))),
            *shlex.split(os.environ.get("LDFLAGS", "")),
            *(["-ldl"] if sys.platform == "linux" else []),
            *("-o", str(output)),
        ],
        check=True,
    )


def compile_in_place() -> None:
    """Replace the file in one step, since a running process may have the old one mapped."""
    with tempfile.TemporaryDirectory(dir=ROOT) as folder:
        compile_extension(built := Path(folder, "extension.so"))
        built.replace(ROOT / EXTENSION)


class ExtensionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        try:
            if sysconfig.get_config_var("Py_GIL_DISABLED"):
                raise OSError("free-threaded Python has no stable ABI")
            if version == "editable":
                return compile_in_place()
            compile_extension(built := Path(self._folder.name, "extension.so"))
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"warmfs's C extension was not built: {error}")
            return
        platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
        build_data["force_include"][str(built)] = EXTENSION
        build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._folder.cleanup()


if __name__ == "__main__":
    compile_in_place()
