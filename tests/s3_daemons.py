"""Real S3 stores on 127.0.0.1, started from the programs on the PATH.

    with ceph(folder) as options:
        warmfs.filesystem("s3", **options).mkdir("bucket")

Each keeps its files in `folder`, and stops its processes when the block ends.
"""

import os
import socket
import subprocess
import time
import urllib.request
import uuid
from contextlib import ExitStack, contextmanager

KEYS = {"key": "testing-key", "secret": "testing-secret"}
CEPH_PROGRAMS = ("ceph", "ceph-mon", "ceph-osd", "monmaptool", "radosgw", "radosgw-admin")
START_SECONDS = 150

# One monitor and one OSD that keeps a single copy of each object in memory.
CEPH_CONFIG = """
[global]
fsid = {fsid}
mon host = {monitor}
public addr = 127.0.0.1
cluster addr = 127.0.0.1
ms bind msgr2 = false
auth cluster required = none
auth service required = none
auth client required = none
run dir = {folder}
admin socket =
log file = {folder}/$name.log
mon cluster log file = {folder}/cluster.log
crash dir = {folder}
mon data = {folder}/mon
mon data avail crit = 0
mon allow pool size one = true
osd pool default size = 1
osd pool default min size = 1
osd pool default pg num = 4
osd pool default pgp num = 4
osd crush chooseleaf type = 0
osd class update on start = false
osd crush update on start = false
osd check max object name len on startup = false
osd data = {folder}/osd
osd objectstore = memstore
memstore device bytes = 3000000000

[client.rgw]
rgw frontends = beast endpoint=127.0.0.1:{port}
rgw data = {folder}/rgw
rgw thread pool size = 32
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def daemon(folder, *command, **environment):
    with open(folder / f"{command[0]}.out", "wb") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | environment)
    try:
        yield process
    finally:
        process.kill()  # Its data is thrown away, so it need not shut down in order.
        process.wait()


def wait_until_it_serves(url, process, folder):
    give_up = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < give_up:
        try:
            with urllib.request.urlopen(url, timeout=5):
                return
        except OSError:
            time.sleep(0.2)
    raise RuntimeError(f"{process.args[0]} did not start; its logs are in {folder}")


@contextmanager
def minio(folder):
    """Yields the storage options."""
    address = f"127.0.0.1:{free_port()}"
    with daemon(
        folder,
        *("minio", "server", folder / "data", "--address", address, "--certs-dir", folder / "tls"),
        MINIO_ROOT_USER=KEYS["key"],
        MINIO_ROOT_PASSWORD=KEYS["secret"],
        MINIO_UPDATE="off",
        MINIO_BROWSER="off",
    ) as process:
        wait_until_it_serves(f"http://{address}/minio/health/cluster", process, folder)
        yield {"endpoint_url": f"http://{address}", **KEYS}


@contextmanager
def ceph(folder):
    """Yields the storage options."""
    fsid, monitor, port = str(uuid.uuid4()), f"v1:127.0.0.1:{free_port()}", free_port()
    config = folder / "ceph.conf"
    config.write_text(CEPH_CONFIG.format(fsid=fsid, monitor=monitor, port=port, folder=folder))
    for name in ("mon", "osd", "rgw"):
        (folder / name).mkdir()

    def run(program, *arguments):
        command = [program, "-c", config, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=START_SECONDS)
        if done.returncode:
            raise RuntimeError(f"{program} failed: {done.stderr}")

    with ExitStack() as stack:

        def start(program, *arguments):
            return stack.enter_context(daemon(folder, program, "-c", config, "-f", *arguments))

        monmap, osd = folder / "monmap", str(uuid.uuid4())
        run("monmaptool", "--create", "--fsid", fsid, "--addv", "a", f"[{monitor}]", monmap)
        run("ceph-mon", "--mkfs", "-i", "a", "--monmap", monmap)
        start("ceph-mon", "-i", "a")
        run("ceph", "osd", "new", osd)
        run("ceph", "osd", "crush", "add", "osd.0", "1", "root=default")
        run("ceph-osd", "--mkfs", "-i", "0", "--osd-uuid", osd)
        start("ceph-osd", "-i", "0")
        url = f"http://127.0.0.1:{port}"
        wait_until_it_serves(url, start("radosgw", "-n", "client.rgw"), folder)
        keys = f"--access-key={KEYS['key']}", f"--secret-key={KEYS['secret']}"
        run("radosgw-admin", "user", "create", "--uid=testing", "--display-name=testing", *keys)
        yield {"endpoint_url": url, **KEYS}
