"""hf://, against a mock of the Hub that huggingface_hub accepts too."""
# ruff: noqa: F811

import dataclasses
import logging
import threading
from pathlib import Path

import huggingface_hub
import pytest

import warmfs
from tests.backends.everywhere import DATA, Everywhere, Remote
from tests.checkpoint.builders import assert_same, sharded_safetensors, weights
from tests.hub import hub  # noqa: F401
from tests.support import MIB, content, eventually, in_threads, run_script
from warmfs.errors import FileChangedError, UnsupportedError

FILES = {"config.json": b"{}", "big.bin": DATA, "a b/é#?.txt": b"odd", "a b/c/d": b"", "e": b"e"}


@pytest.fixture
def fs(hub):
    hub.commit("me/model", FILES)
    return warmfs.filesystem("hf", timeout=5)


@pytest.mark.slow
class TestEverywhere(Everywhere):
    @pytest.fixture
    def remote(self, hub):
        hub.commit("me/model", {})
        hub.repositories["me/model"].private = True
        return Remote(
            "hf://me/model@main",
            {"token": "hf_member"},
            lambda name, data: hub.commit("me/model", {name: data}),
            lambda: hub.sent,
        )


@pytest.mark.parametrize(
    "top",
    [
        "me/model",
        "me/model@main",
        "datasets/me/data",
        "datasets/me/data@refs/convert/parquet",
        "datasets/me/data@refs/pr/1",
        "datasets/me/data@my%2Fbranch",
        "spaces/me/app@{commit}",
    ],
)
def test_it_agrees_with_the_hubs_own_filesystem(hub, fs, top):
    for ref in ("main", "refs/convert/parquet", "refs/pr/1", "my/branch"):
        hub.commit("datasets/me/data", FILES | {"e": ref.encode()}, ref)
    top = top.format(commit=hub.commit("spaces/me/app", FILES))
    theirs = huggingface_hub.HfFileSystem(skip_instance_cache=True)
    assert fs.find(f"hf://{top}") == sorted(theirs.find(top))
    assert fs.ls(f"{top}/a b") == sorted(theirs.ls(f"{top}/a b", detail=False))
    assert fs.glob(f"{top}/*.json") == theirs.glob(f"{top}/*.json") == [f"{top}/config.json"]
    for path in fs.find(top):
        assert fs.cat_file(path) == theirs.cat_file(path)
        ours, expected = fs.info(path), theirs.info(path)
        for key in ("name", "size", "type", "blob_id"):
            assert ours[key] == expected[key]
        assert ours["lfs"] == (expected["lfs"] and dataclasses.asdict(expected["lfs"]))


def test_the_hubs_own_client_downloads_from_the_mock(fs, tmp_path):
    for name in ("big.bin", "config.json"):
        path = huggingface_hub.hf_hub_download("me/model", name, cache_dir=tmp_path / "cache")
        assert Path(path).read_bytes() == FILES[name]


def test_a_branch_stays_at_one_commit_until_the_cache_is_invalidated(hub, fs):
    first = fs.info("me/model")["commit"]
    file = fs.open("me/model/big.bin")
    assert file.read(9) == DATA[:9]
    second = hub.commit("me/model", {"big.bin": DATA[::-1], "e": b"new", "added": b""})
    other = warmfs.filesystem("hf", cache=False)
    assert (other.cat("me/model@main/e"), fs.exists("me/model/added")) == (b"e", False)
    assert file.pread(5 * MIB, 9) == DATA[5 * MIB :][:9]
    fs.invalidate_cache("me/another")
    assert fs.info("me/model")["commit"] == first
    fs.invalidate_cache("me/model")
    assert (fs.info("me/model")["commit"], other.cat("me/model/e")) == (second, b"new")
    with pytest.raises(FileChangedError):
        file.pread(3 * MIB, 9)
    assert fs.cat(f"me/model@{first}/e") == b"e"


def test_a_file_that_a_commit_leaves_alone_keeps_its_blocks(hub, fs):
    assert fs.cat("me/model/big.bin") == DATA
    hub.commit("me/model", {"e": None})
    fs.invalidate_cache()
    assert (fs.cat("me/model/big.bin"), fs.exists("me/model/e")) == (DATA, False)
    assert hub.sent == len(DATA)


def test_a_push_during_a_load_mixes_no_shards(hub):
    old, new = (sharded_safetensors(weights(seed), 3) for seed in (1, 2))
    hub.commit("me/model", old)
    hub.cdn.hook = lambda seen: hub.commit("me/model", new) and None
    assert_same(warmfs.checkpoint.load("hf://me/model"), weights(1))


@pytest.mark.slow
def test_another_process_at_another_commit_changes_nothing_here(hub, fs, tmp_path):
    warmfs.configure(shared=True, shared_dir=tmp_path / "shared")
    assert fs.cat("me/model/config.json") == b"{}"
    hub.commit("me/model", {"e": b"new"})
    assert run_script("import warmfs; print(warmfs.open('hf://me/model/e').read())") == "b'new'\n"
    assert fs.cat("me/model/e") == b"e"


def test_each_question_reaches_the_hub_once(hub, fs):
    found = in_threads(6, lambda n: fs.cat_file("me/model/big.bin", n * MIB, (n + 1) * MIB))
    assert b"".join(found) == DATA[: 6 * MIB]
    warmfs.clear_cache()
    assert fs.cat("me/model/big.bin") == DATA
    assert [hub.calls(kind) for kind in ("revision", "paths-info", "resolve")] == [1, 1, 1]
    assert len(hub.cdn.log) > 6
    fs.find("me/model")
    hub.log.clear()
    assert fs.isfile("me/model/a b/c/d") and not fs.isfile("me/model/absent")
    assert fs.find("me/model") and hub.log == []


def test_an_expired_link_is_renewed_once(hub, fs, caplog):
    caplog.set_level(logging.DEBUG, "warmfs")
    hub.commit("me/model", {"big.bin": (data := content(24 * MIB))})
    with warmfs.open("hf://me/model/big.bin", token="hf_member") as file:
        assert file.pread(0, 9) == data[:9]
        hub.cdn.key = "hunter2"
        assert file.read() == data
    assert hub.calls("resolve") == 2
    assert all("authorization" not in seen.headers for seen in hub.cdn.log)
    assert "Signature=..." in caplog.text
    assert "hunter2" not in caplog.text and "hf_member" not in caplog.text


@pytest.mark.parametrize("kind", ["revision", "paths-info", "resolve"])
def test_the_rate_limit_is_waited_out_or_reported(hub, fs, kind):
    pauses, limit = [], [20]

    def refuse(seen):
        if f"/{kind}/" in seen.target and limit:
            return 429, {"RateLimit": f'"api";r=0;t={limit.pop()}'}, b""

    hub.hook = refuse
    fs._store.backend.retry = warmfs.plugins.Retry(60, sleep=pauses.append)
    assert (fs.cat("me/model/e"), pauses) == (b"e", [20])
    fs.invalidate_cache()
    limit.append(250)
    with pytest.raises(TimeoutError, match="pause of 250 s"):
        fs.cat("me/model/config.json")


def test_a_gated_repository_says_what_to_do_and_opens_after_a_login(hub, fs, monkeypatch):
    hub.repositories["me/model"].gated = True
    for token in (None, "hf_stranger"):
        with pytest.raises(PermissionError, match=f"gated: ask for access at {hub.url}/me/model,"):
            warmfs.open("hf://me/model@main/big.bin", token=token).read()
    monkeypatch.setenv("HF_TOKEN", "hf_member")
    eventually(lambda: isinstance(fs.cat(["me/model/e"], on_error="return")["me/model/e"], bytes))
    with pytest.raises(PermissionError):
        warmfs.open("hf://me/model/e", token=False).read()


def test_the_token_comes_from_a_login(hub, tmp_path):
    hub.commit("me/secret", {"f": b"data"})
    hub.repositories["me/secret"].private = True
    with pytest.raises(PermissionError, match="there is no token"):
        warmfs.filesystem("hf", token=True)
    (tmp_path / "hf").mkdir()
    (tmp_path / "hf" / "token").write_text("hf_member\n")
    assert warmfs.open("hf://me/secret/f").read() == b"data"
    with pytest.raises(FileNotFoundError, match="or it is private"):
        warmfs.open("hf://me/secret/f", token=False)


@pytest.mark.parametrize(
    ("path", "options", "error", "message"),
    [
        ("me/none/f", {}, FileNotFoundError, "no model 'me/none', or it is private"),
        ("datasets/me/model/f", {"token": "hf_member"}, FileNotFoundError, "no dataset 'me/model'"),
        ("me/model@none/f", {}, FileNotFoundError, "no revision 'none'"),
        (f"me/model@{'0' * 40}", {}, FileNotFoundError, "no revision '000"),
        ("me/model/none", {}, FileNotFoundError, "No such file"),
        ("me/a model/f", {}, FileNotFoundError, "No such repository"),
        ("me/model/e", {"token": "hf_wrong"}, PermissionError, "rejects the token"),
        ("gpt2", {}, UnsupportedError, "names no repository"),
        ("datasets/me", {}, UnsupportedError, "names no repository"),
        ("buckets/me/b/f", {}, UnsupportedError, "not buckets"),
        ("me/model/e", {"revision": "v1"}, ValueError, "a revision goes in the path"),
    ],
)
def test_errors_name_the_cause(fs, path, options, error, message):
    for call in ("info", "ls", "cat_file"):
        with pytest.raises(error, match=message):
            getattr(warmfs.filesystem("hf", **options), call)(path)


def test_a_revision_beside_the_path_is_reported(fs):
    with pytest.warns(UserWarning, match="revision is ignored"):
        fs.open("me/model/e", revision="v1")


def test_a_hub_that_is_wrong_silent_or_forbidden_is_an_error(hub, monkeypatch):
    fs, release = warmfs.filesystem("hf", timeout=0.3), threading.Event()
    hub.hook = lambda seen: (200, {}, b"<html>Sign in</html>")
    with pytest.raises(OSError, match="did not answer as the Hub does"):
        fs.exists("me/model/e")
    hub.hook = lambda seen: release.wait() and None
    with pytest.raises(TimeoutError):
        fs.exists("me/model/e")
    release.set()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="HF_HUB_OFFLINE is set"):
        fs.exists("me/model/e")


def test_a_download_of_another_size_is_refused(hub, fs):
    hub.cdn.hook = lambda seen: (200, {}, b"version https://git-lfs")
    with pytest.raises(OSError, match="the download has 23 bytes"):
        fs.cat("me/model/big.bin")


@pytest.mark.slow
def test_without_huggingface_hub_the_error_names_the_extra(hub):
    script = """
        import sys, warmfs
        sys.modules["huggingface_hub"] = None
        assert "hf" in warmfs.plugins.schemes()
        try:
            warmfs.filesystem("hf")
        except ImportError as error:
            print(error)
    """
    assert "pip install 'warmfs[hf]'" in run_script(script)
