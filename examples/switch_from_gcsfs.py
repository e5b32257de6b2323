"""Show what changes when a program moves from gcsfs or s3fs to warmfs.

With no URL it runs on a simulated bucket, and needs no account. With a URL it writes one small
file in a new folder there. docs/guides/switch-from-gcsfs.md explains each step.
"""

import argparse
import subprocess
import sys

import fsspec
from scratch import URL_HELP, scratch_folder

import warmfs


def read(url):
    """Read a file through fsspec, and say how many requests that took."""
    before = warmfs.stats().http_requests
    with fsspec.open(url, "r") as file:
        text = file.read()
    return f"{text!r} (requests: {warmfs.stats().http_requests - before})"


def write_from_another_process(url, text):
    code = "import sys, fsspec; fs, path = fsspec.url_to_fs(sys.argv[1]); "
    code += "fs.write_text(path, sys.argv[2])"
    subprocess.run([sys.executable, "-c", code, url, text], check=True)


def demonstrate(folder):
    url = f"{folder}/notes.txt"
    warm_url = f"warm{url}"
    scheme = url.partition("://")[0]
    # The default is 5 seconds. A longer time makes step 4 come out the same on a slow machine.
    warmfs.configure(stat_max_age="10min")

    print(f"1. A warm{scheme}:// URL needs no setup.")
    with fsspec.open(warm_url, "w") as file:
        file.write("first")
    print("   cold read:", read(warm_url))
    print("   warm read:", read(warm_url))

    print(f"2. After warmfs.register(), {scheme}:// uses the same cache.")
    warmfs.register()
    print("   read:", read(url))

    print("3. A write that fails leaves the old file.")
    try:
        with fsspec.open(url, "w") as file:
            file.write("half of a")
            raise RuntimeError("the program failed")
    except RuntimeError:
        print("   read:", read(url))

    print("4. Another process's write can take stat_max_age to show.")
    write_from_another_process(warm_url, "second")
    print("   stale read:", read(url))
    fs = warmfs.filesystem(scheme)  # In place of gcsfs.GCSFileSystem() or s3fs.S3FileSystem().
    fs.invalidate_cache()
    print("   after invalidate_cache():", read(url))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", nargs="?", help=URL_HELP)
    with scratch_folder(parser.parse_args().url) as folder:
        demonstrate(folder)
