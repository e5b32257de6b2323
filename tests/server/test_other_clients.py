"""gcsfs, obstore and boto3 against the local server."""

import random

import boto3
import botocore.exceptions
import gcsfs
import pytest

from warmfs.testing import Fault, GCSServer

DATA = random.Random(0).randbytes(11_000_003)


@pytest.fixture
def fs(server):
    return gcsfs.GCSFileSystem(token="anon", endpoint_url=server.url, skip_instance_cache=True)


def test_gcsfs_reads(server, fs):
    server.put("data", "key", DATA)
    assert fs.cat_file("data/key", concurrency=4) == DATA
    assert fs.cat_file("data/key", -10) == DATA[-10:]
    with fs.open("data/key") as file:
        file.seek(6_000_000)
        assert file.read() == DATA[6_000_000:]
    with pytest.raises(FileNotFoundError):
        fs.cat_file("data/missing")


@pytest.mark.parametrize("consistency", ["md5", "size"])
def test_gcsfs_writes(server, fs, consistency):
    fs.pipe_file("data/small", b"ends in CR\r", consistency=consistency)
    with fs.open("data/large", "wb", consistency=consistency) as file:
        file.write(DATA[:7_000_001])
        file.write(DATA[7_000_001:])
    assert (server.get("data", "small"), server.get("data", "large")) == (b"ends in CR\r", DATA)
    with pytest.raises(FileExistsError):
        fs.pipe_file("data/small", b"", mode="create")


def test_gcsfs_carries_on_after_a_short_308(server, fs):
    pytest.importorskip("gcsfs", minversion="2026")  # 2025.3 then sends a chunk of a wrong size.
    server.inject(Fault(kind="upload_chunk", short_308=300_000, times=1))
    fs.pipe_file("data/key", DATA, chunksize=5 << 20)
    assert server.get("data", "key") == DATA
    assert server.requests[2].headers["content-range"].startswith("bytes 262144-")


def test_gcsfs_namespace(server, fs):
    for name in ("d/1", "d/2", "d/s/3"):
        server.put("data", name, name.encode())
    server.inject(Fault(kind="list", page_size=1))
    assert sorted(fs.ls("data/d")) == ["data/d/1", "data/d/2", "data/d/s"]
    fs.cp("data/d/1", "data/copy")
    fs.mv("data/d/2", "data/moved")
    fs.merge("data/both", ["data/copy", "data/moved"])
    fs.rm("data/d", recursive=True)
    assert fs.cat(fs.find("data")) == {
        "data/both": b"d/1d/2",
        "data/copy": b"d/1",
        "data/moved": b"d/2",
    }


def test_obstore_over_tls():
    store_module = pytest.importorskip("obstore.store")
    with GCSServer(tls=True) as server, open(server.ca_file) as authority:
        server.create_bucket("data")
        store = store_module.GCSStore(
            "data",
            base_url=server.url,
            bearer_token="any",
            client_options={"root_certificate": authority.read()},
        )
        store.put("d/key", DATA)
        assert store.head("d/key")["size"] == len(DATA)
        assert store.get("d/key").bytes() == DATA
        assert store.get_range("d/key", start=5, end=9) == DATA[5:9]
        assert [entry["path"] for entry in store.list().collect()] == ["d/key"]
        assert {request.api for request in server.requests} == {"xml"}


def test_boto3_reads(server):
    for name in ("a b+c", "d/1", "d/2"):
        server.put("data", name, b"0123456789")
    s3 = boto3.client("s3", endpoint_url=server.url)
    key = {"Bucket": "data", "Key": "a b+c"}
    head = s3.head_object(**key, ChecksumMode="ENABLED")
    assert head["ChecksumCRC32C"] == server.stat("data", "a b+c")["crc32c"]
    part = s3.get_object(**key, Range="bytes=2-4", IfMatch=head["ETag"], ChecksumMode="ENABLED")
    assert (part["Body"].read(), "ChecksumCRC32C" in part) == (b"234", False)

    server.put("data", "a b+c", b"changed")
    with pytest.raises(botocore.exceptions.ClientError, match="PreconditionFailed"):
        s3.get_object(**key, IfMatch=head["ETag"])
    with pytest.raises(s3.exceptions.NoSuchKey):
        s3.get_object(Bucket="data", Key="missing")

    pages = s3.get_paginator("list_objects_v2").paginate(Bucket="data", Delimiter="/", MaxKeys=1)
    listing = pages.build_full_result()
    assert [entry["Key"] for entry in listing["Contents"]] == ["a b+c"]
    assert listing["CommonPrefixes"] == [{"Prefix": "d/"}]
