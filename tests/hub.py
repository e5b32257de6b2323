"""As much of the Hugging Face Hub as reading takes, on 127.0.0.1, with a CDN at another origin."""

import hashlib
import json
import os
import re
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote

import pytest

from tests.support import reset_warmfs
from tests.web import Server, ranged

_API = re.compile(r"/api/(\w+s/[^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_RESOLVE = re.compile(r"/((?:datasets/|spaces/)?[^/]+/[^/]+)/resolve/([^/]+)/(.+)")
_LFS_BYTES = 1000


class Blob(NamedTuple):
    size: int
    oid: str
    sha256: str


class Repository:
    def __init__(self):
        self.commits, self.refs = {}, {}
        self.private = self.gated = False


def _refusal(status, code, message):
    headers = {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {})
    return status, headers, json.dumps({"error": message}).encode()


def _json(value, headers=None):
    return 200, {"Content-Type": "application/json"} | (headers or {}), json.dumps(value).encode()


class CDN(Server):
    """Serves contents by their hash, to links that have the current `key`."""

    def __init__(self):
        super().__init__()
        self.contents, self.key = {}, "first"

    def answer(self, seen):
        if seen.query != f"Signature={self.key}":
            return 403, {}, b"expired"
        return ranged(seen, self.contents[seen.path[1:]], {"ETag": '"of the CDN"'})


class Hub(Server):
    """A repository is named as in an hf:// path. Only the token "hf_member" opens closed ones."""

    def __init__(self, page_size=1000):
        super().__init__()
        self.cdn, self.repositories, self.page_size = CDN(), {}, page_size

    def __exit__(self, *exception):
        super().__exit__()
        self.cdn.__exit__()

    def commit(self, name, files, ref="main"):
        """Add files, or with None remove them. Returns the commit."""
        repository = self.repositories.setdefault(name, Repository())
        tree = dict(repository.commits.get(repository.refs.get(ref), {}))
        for path, data in files.items():
            if data is None:
                del tree[path]
                continue
            oid = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
            tree[path] = Blob(len(data), oid, hashlib.sha256(data).hexdigest())
            self.cdn.contents[tree[path].sha256] = data
        commit = repository.refs[ref] = os.urandom(20).hex()
        repository.commits[commit] = tree
        return commit

    def link(self, blob):
        return f"{self.cdn.url}/{blob.sha256}?Signature={self.cdn.key}"

    def calls(self, kind):
        return sum(f"/{kind}/" in seen.target for seen in self.log)

    @property
    def sent(self):
        direct = [s.sent for s in self.log if "/resolve/" in s.target and s.status in (200, 206)]
        return self.cdn.sent + sum(direct)

    def answer(self, seen):
        route = seen.target.partition("?")[0]
        if found := _API.fullmatch(route):
            name, call, revision, path = found.groups()
        elif found := _RESOLVE.fullmatch(route):
            (name, revision, path), call = found.groups(), "resolve"
        else:
            return 404, {}, b""
        token = seen.headers.get("authorization", "").removeprefix("Bearer ")
        if token not in ("", "hf_member", "hf_stranger"):
            return _refusal(401, None, "Invalid credentials in Authorization header")
        repository = self.repositories.get(name.removeprefix("models/"))
        if repository is None or (repository.private and token != "hf_member"):
            if not token:
                return _refusal(401, None, "Invalid username or password.")
            return _refusal(404, "RepoNotFound", "Repository not found")
        revision, path = unquote(revision or "main"), unquote(path or "")
        commit = repository.refs.get(revision, revision)
        if commit not in repository.commits:
            return _refusal(404, "RevisionNotFound", f"Invalid rev id: {revision}")
        tree = repository.commits[commit]
        if call == "resolve":
            if repository.gated and token != "hf_member":
                return _refusal(403 if token else 401, "GatedRepo", "Access is restricted.")
            return self._resolve(seen, commit, tree.get(path))
        if call == "paths-info":
            wanted = parse_qs(seen.body.decode())["paths"]
            return _json([entry for entry in _entries(tree) if entry["path"] in wanted])
        if call == "tree":
            return self._tree(seen, route, tree, path)
        return _json({"id": name.partition("/")[2], "sha": commit})

    def _resolve(self, seen, commit, blob):
        if blob is None:
            return _refusal(404, "EntryNotFound", "Entry not found")
        headers = {"X-Repo-Commit": commit}
        if blob.size < _LFS_BYTES:
            return ranged(seen, self.cdn.contents[blob.sha256], headers | {"ETag": f'"{blob.oid}"'})
        linked = {"X-Linked-Size": blob.size, "X-Linked-ETag": f'"{blob.sha256}"'}
        return 302, headers | linked | {"Location": self.link(blob)}, b""

    def _tree(self, seen, route, tree, path):
        query, top = parse_qs(seen.query), f"{path}/" if path else ""
        recursive = query.get("recursive", [""])[0].lower() == "true"
        below = [entry for entry in _entries(tree) if entry["path"].startswith(top)]
        if path and not below:
            return _refusal(404, "EntryNotFound", f"{quote(path)} does not exist")
        below = [entry for entry in below if recursive or "/" not in entry["path"][len(top) :]]
        stop = int(query.get("cursor", [0])[0]) + self.page_size
        link = f'<{self.url}{route}?recursive={recursive}&cursor={stop}>; rel="next"'
        return _json(below[stop - self.page_size : stop], {"Link": link} if below[stop:] else {})


def _entries(tree):
    folders = {path[:at] for path in tree for at, letter in enumerate(path) if letter == "/"}
    for path in sorted(folders):
        yield {"type": "directory", "path": path, "oid": "0" * 40, "size": 0}
    for path, blob in sorted(tree.items()):
        entry = {"type": "file", "path": path, "oid": blob.oid, "size": blob.size}
        lfs = {"oid": blob.sha256, "size": blob.size, "pointerSize": 134}
        yield entry | ({"lfs": lfs} if blob.size >= _LFS_BYTES else {})


def environment(hub, home):
    return {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The only Hub that this process and its children know, and none of the machine's settings."""
    from huggingface_hub import constants

    from warmfs.filesystems.hf import _backend

    with Hub(page_size=3) as hub:
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        for name, value in environment(hub, tmp_path / "hf").items():
            monkeypatch.setenv(name, value)
        # It has read the environment at its import.
        for name, value in {
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_TOKEN_PATH": str(tmp_path / "hf" / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": False,
        }.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(_backend, "_commits", {})
        reset_warmfs()  # A cached filesystem would still have the last endpoint.
        yield hub
