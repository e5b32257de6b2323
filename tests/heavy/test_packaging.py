"""What a user installs: pip puts it in a new environment, and it runs away from the checkout.

Each test is one long story, since an environment is slow to build.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import venv

import pytest

from tests import loopback
from tests.support import MIB, ROOT, content

pytestmark = pytest.mark.timeout(1200)

DATA = content(3 * MIB)

JOB = """
import sys, fsspec

for _ in range(2):
    with fsspec.open(sys.argv[1]) as file:
        data = file.read()
with fsspec.open(sys.argv[1] + ".copy", "wb") as file:
    file.write(data)

import warmfs

assert warmfs.__file__.startswith(sys.prefix)
print(warmfs.stats().bytes_fetched, warmfs.stats().bytes_served)
"""

# It never mentions warmfs.
UNCHANGED_SCRIPT = """
import multiprocessing, sys, fsspec

def read(url):
    opener = fsspec.open(url, **({"token": "anon"} if url.startswith("g") else {}))
    with opener as file:
        assert file.read() == b"small"
    return type(opener.fs).__module__.split(".")[0]

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*set(map(read, sys.argv[1:])), *set(pool.map(read, sys.argv[1:])))
"""
URLS = [f"{scheme}://bucket/small" for scheme in ("gs", "gcs", "s3", "s3a")]


class Environment:
    def __init__(self, folder, variables):
        self.folder = folder
        venv.create(folder / "venv", with_pip=True, symlinks=True)
        (folder / "job.py").write_text(JOB)
        (folder / "unchanged.py").write_text(UNCHANGED_SCRIPT)
        (guard := folder / "guard").mkdir()
        shutil.copy(loopback.__file__, guard)
        (guard / "sitecustomize.py").write_text(
            "import sys, loopback\nsys.addaudithook(loopback.refuse_other_hosts)\n"
        )
        self.variables = os.environ | variables | {"PYTHONPATH": str(guard)}

    def run(self, program, *arguments, variables=None):
        return subprocess.run(
            [self.folder / "venv/bin" / program, *arguments],
            cwd=self.folder,
            env=variables or self.variables,
            capture_output=True,
        )

    def output(self, *command, **options):
        result = self.run(*command, **options)
        assert result.returncode == 0, (result.stdout + result.stderr).decode()
        return result.stdout

    def error(self, *command):
        """The last line that a failing command prints."""
        result = self.run(*command)
        assert result.returncode != 0
        return result.stderr.decode().splitlines()[-1]

    def pip(self, *arguments, **variables):
        variables |= {"PYTHONPATH": ""}
        variables = loopback.ORIGINAL_ENVIRONMENT | variables
        return self.output("pip", *arguments, variables=variables).decode()

    def install(self, *requirements):
        self.pip("install", "--no-compile", *requirements)
        self.pip("check")

    def check_demo(self):
        assert b"Every byte matched" in self.output("warmfs", "demo", "--size", "8MiB")

    def transport(self):
        return self.output("warmfs", "--version").decode().splitlines()[1].split()[1]

    def who_serves(self, *urls):
        """In a script, and in a worker that it spawns."""
        return self.output("python", "unchanged.py", *urls).decode().split()


@pytest.fixture
def environment(server, s3, tmp_path):
    for name, data in {"large": DATA, "small": b"small"}.items():
        server.put("bucket", name, data)
        s3.put(f"bucket/{name}", data)
    yield Environment(tmp_path, {"STORAGE_EMULATOR_HOST": server.url, "AWS_ENDPOINT_URL": s3.url})
    shutil.rmtree(tmp_path / "venv")


def check_job_and_command(environment, scheme):
    counters = environment.output("python", "job.py", f"warm{scheme}://bucket/large").split()
    assert list(map(int, counters)) == [len(DATA), 2 * len(DATA)]
    assert environment.output("warmfs", "cat", f"{scheme}://bucket/large.copy") == DATA
    assert f"warmfs.filesystems.{scheme.replace('gs', 'gcs')}:plugin" in (
        environment.output("warmfs", "plugins").decode()
    )


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is not a git checkout")
def test_from_the_git_url_alone(environment):
    repository = f"git+{ROOT.as_uri()}"  # What is committed, so a file never added is missed.
    environment.install(repository)
    assert environment.transport() == "native"
    environment.check_demo()
    check_job_and_command(environment, "gs")
    assert "gcsfs" in environment.error("python", "unchanged.py", URLS[0])

    needing_extras = [
        ("warmfs", "cat", "s3://bucket/small"),
        ("python", "-c", "import warmfs.checkpoint"),
        ("python", "-c", "import warmfs.testing as t; t.GCSServer(tls=True).close()"),
        ("python", "-m", "warmfs.testing.conformance", "--scratch", ".", "--collect-only"),
    ]
    advice = []
    for command in needing_extras:
        _, found, packages = environment.error(*command).partition(": pip install ")
        # warmfs is on no public index, where the name could be anyone's.
        assert found and "warmfs" not in packages, command
        advice += packages.split()
    environment.install(*advice)
    for command in needing_extras:
        environment.output(*command)

    environment.install(f"{repository}#subdirectory=takeover")
    assert environment.who_serves(*URLS) == ["warmfs", "warmfs"]


def test_without_a_compiler_and_then_editable(environment, server):
    source = environment.folder / "source"
    shutil.copytree(ROOT / "warmfs", source / "warmfs", ignore=shutil.ignore_patterns("*.so"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md"):
        shutil.copy(ROOT / name, source)
    environment.pip("install", "--no-compile", source, CC="no-such-compiler")
    assert environment.transport() == "pycurl"
    check_job_and_command(environment, "gs")
    server.put("bucket", "huge", huge := content(40 * MIB))
    result = environment.run("warmfs", "cat", "gs://bucket/huge")
    assert result.stdout == huge
    assert result.stderr.count(b"C compiler") == 1

    environment.install("--editable", source)
    assert environment.transport() == "native"


def source_archive(dist):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", dist]
    subprocess.run(build, cwd=ROOT, check=True)
    (archive,) = dist.iterdir()
    return archive


def test_from_the_source_archive(environment):
    archive = source_archive(environment.folder / "dist")
    with tarfile.open(archive) as contents:
        assert [name for name in contents.getnames() if name.endswith((".so", ".pyc"))] == []
    environment.install(archive)
    assert environment.transport() == "native"
    environment.check_demo()


def test_a_wheel_beside_the_libraries_that_users_have(environment):
    # As a release is made: the wheel comes from the source archive.
    dist = environment.folder / "dist"
    environment.pip("wheel", "--no-deps", "-w", dist, source_archive(dist), ROOT / "takeover")
    (wheel,), (takeover,) = dist.glob("warmfs-*.whl"), dist.glob("warmfs_takeover-*.whl")

    assert "-cp311-abi3-" in wheel.name

    environment.install("boto3", "datasets", "gcsfs")
    before = set(environment.pip("freeze").splitlines())
    environment.install(f"{wheel}[s3,checkpoint,otel]")
    assert before <= set(environment.pip("freeze").splitlines())  # Nothing had to change version.
    check_job_and_command(environment, "gs")
    check_job_and_command(environment, "s3")
    environment.check_demo()
    assert environment.transport() == "native"

    assert environment.who_serves(URLS[0]) == ["gcsfs", "gcsfs"]
    environment.install(takeover)
    assert environment.who_serves(*URLS) == ["warmfs", "warmfs"]
    environment.pip("uninstall", "-y", "warmfs-takeover")
    assert environment.who_serves(URLS[0]) == ["gcsfs", "gcsfs"]
