"""az:// against Azurite, with the Azure SDK and adlfs as witnesses."""

import base64
import errno
import logging
import time
import uuid
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import parse_qs

import adlfs
import pandas as pd
import pytest
import transformers
import trustme
from azure.core.credentials import AccessToken
from azure.storage.blob import BlobServiceClient, ContentSettings, generate_container_sas
from upath import UPath

import warmfs
import warmfs.testing
from tests.azurite import ACCOUNT, KEY, Relay, access_token, azurite, connection_string
from tests.backends.everywhere import DATA, Everywhere, Remote
from tests.checkpoint.builders import assert_same, weights
from tests.hub import hub  # noqa: F401
from tests.support import MIB, content, eventually, in_threads
from tests.web import Site
from warmfs import gfile
from warmfs.errors import FileChangedError, UnsupportedError, WriteDeniedError
from warmfs.filesystems.azure import _changes
from warmfs.torch import FileDataset
from warmfs.transformers import from_pretrained, save_pretrained

LARGE = content(17 * MIB)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with azurite(tmp_path_factory.mktemp("azurite")) as port:
        yield port


class Store(NamedTuple):
    """A new container. warmfs reaches it through the relay, and the SDK directly."""

    name: str
    relay: Relay
    sdk: object
    options: dict

    @property
    def fs(self):
        return warmfs.filesystem("az", **self.options)

    def __truediv__(self, name):
        return f"{self.name}/{name}"

    def put(self, name, data, **options):
        self.sdk.upload_blob(name, data, overwrite=True, **options)
        return self / name

    def blobs(self):
        return {name: self.sdk.download_blob(name).readall() for name in self.sdk.list_blob_names()}

    def signature(self, permission):
        expiry = datetime.now(UTC) + timedelta(hours=1)
        return generate_container_sas(ACCOUNT, self.name, KEY, permission=permission, expiry=expiry)


@pytest.fixture
def store(port):
    text = connection_string(f"http://127.0.0.1:{port}")
    with BlobServiceClient.from_connection_string(text) as service, Relay(port) as relay:
        name = f"c{uuid.uuid4().hex}"
        options = {"connection_string": connection_string(relay.url), "timeout": 20}
        yield Store(name, relay, service.create_container(name), options)
        if service.get_container_client(name).exists():
            service.delete_container(name)


class TestConformance(warmfs.testing.BackendConformance):
    @pytest.fixture
    def url(self, store):
        yield f"az://{store.name}"
        assert list(store.sdk.list_blob_names()) == []

    @pytest.fixture
    def storage_options(self, store, port):
        return {"connection_string": connection_string(f"http://127.0.0.1:{port}"), "timeout": 20}

    @pytest.fixture
    def limits(self):
        return ["no-backslash"]


class TestEverywhere(Everywhere):
    @pytest.fixture
    def remote(self, store):
        top = f"abfss://{store.name}@{ACCOUNT}.dfs.core.windows.net"
        return Remote(top, store.options, store.put, lambda: store.relay.sent)


def test_it_agrees_with_adlfs(store, port):
    settings = ContentSettings(content_type="text/plain", cache_control="no-store")
    store.put("d/f", b"data", metadata={"a": "1"}, content_settings=settings)
    store.put("d/e/g", b"")
    store.put("d/empty", b"", metadata={"hdi_isfolder": "true"})
    text = connection_string(f"http://127.0.0.1:{port}")
    theirs = adlfs.AzureBlobFileSystem(connection_string=text, skip_instance_cache=True)
    assert store.fs.ls(store / "d") == sorted(theirs.ls(store / "d", detail=False))
    expected = theirs.info(store / "d/f", refresh=True)
    for ours in (store.fs.info(store / "d/f", refresh=True), store.fs.ls(store / "d", True)[-1]):
        assert expected.keys() <= ours.keys()
        for key in ("name", "size", "type", "etag", "metadata", "last_modified", "creation_time"):
            assert ours[key] == expected[key], key
        found = ours["content_settings"]
        assert (
            base64.b64decode(found.pop("content_md5")) == expected["content_settings"].content_md5
        )
        assert found == {key: expected["content_settings"][key] for key in found}
    store.fs.pipe(store / "large", LARGE, content_settings=settings, metadata={"b": "2"})
    assert theirs.cat(store / "large") == LARGE
    info = theirs.info(store / "large")
    assert (info["metadata"], info["content_settings"].content_type) == ({"b": "2"}, "text/plain")


def test_libraries_take_its_urls(store, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", store.options["connection_string"])
    table = pd.DataFrame({"a": range(100)})
    table.to_parquet(f"warmaz://{store.name}/t.parquet")
    url = f"abfss://{store.name}@{ACCOUNT}.dfs.core.windows.net"
    assert pd.read_parquet(f"warm{url}/t.parquet").equals(table)
    assert [path.name for path in UPath(f"warmabfs://{store.name}").iterdir()] == ["t.parquet"]
    assert gfile.listdir(url) == ["t.parquet"]
    store.fs.cp(f"abfs://{store.name}/t.parquet", f"{url}/copy")
    assert sorted(store.blobs()) == ["copy", "t.parquet"]


def test_a_checkpoint_is_saved_and_replaced(store):
    url, options = f"az://{store.name}/model", {"storage_options": store.options}
    for tensors in (weights(1), weights(2)):
        warmfs.checkpoint.save(tensors, url, max_shard_size="2MiB", **options)
        assert_same(warmfs.checkpoint.load(url, **options), tensors)
    assert len(store.blobs()) == 3


def test_a_model_goes_from_the_hub_to_a_container(store, hub, tmp_path):  # noqa: F811
    config = transformers.GPT2Config(vocab_size=50, n_embd=8, n_layer=1, n_head=1)
    (model := transformers.GPT2Model(config)).save_pretrained(tmp_path / "model")
    hub.commit("me/model", {path.name: path.read_bytes() for path in tmp_path.glob("model/*")})
    url, options = f"az://{store.name}/model", {"storage_options": store.options}
    save_pretrained(from_pretrained(transformers.AutoModel, "hf://me/model@main"), url, **options)
    found = from_pretrained(transformers.AutoModel, url, **options).state_dict()
    assert all(found[name].equal(tensor) for name, tensor in model.state_dict().items())


def test_datasets_take_files_from_a_container_the_hub_and_the_web(store, hub):  # noqa: F811
    files = {f"d/{number}": content(2000, number) for number in range(3)}
    hub.commit("datasets/me/data", files)
    with Site() as site:
        signed = [f"{site.put(name, data)}?sig=1" for name, data in files.items()]
        for name, data in files.items():
            store.put(name, data)
        container = f"abfss://{store.name}@{ACCOUNT}.dfs.core.windows.net/d"
        for source, options in [
            (container, store.options),
            ("hf://datasets/me/data", {}),
            (signed, {}),
        ]:
            dataset = FileDataset(source, storage_options=options)
            assert [dataset[index].data for index in range(len(dataset))] == list(files.values())


def test_blocks_go_under_ids_of_their_own(store):
    for name in "ab":
        store.fs.pipe(store / name, LARGE)
    ids = [b.id for n in "ab" for b in store.sdk.get_blob_client(n).get_block_list()[0]]
    assert len(ids) == len(set(ids)) == 6
    assert store.blobs() == {"a": LARGE, "b": LARGE}


def test_of_two_large_writes_the_first_to_close_stands(store):
    with (
        pytest.raises(FileChangedError, match="another write"),
        store.fs.open(store / "f", "wb") as f,
    ):
        f.write(LARGE)
        eventually(lambda: sum(seen.status == 201 for seen in store.relay.log) == 2)
        store.fs.pipe(store / "f", LARGE[::-1])
    assert store.blobs() == {"f": LARGE[::-1]}


def test_blocks_that_another_program_has_left_are_no_obstacle(store):
    store.sdk.get_blob_client("f").stage_block("x" * 20, b"left behind")
    store.fs.pipe(store / "f", LARGE)
    assert store.blobs() == {"f": LARGE}
    store.sdk.get_blob_client("f").stage_block("1", b"left behind")
    with pytest.raises(OSError, match="ids too short"):
        store.fs.pipe(store / "f", LARGE[::-1])


def is_commit(seen):
    return seen.method == "PUT" and "comp=block&" not in seen.query


@pytest.mark.parametrize("data", [b"data", LARGE], ids=["small", "large"])
@pytest.mark.parametrize("how", ["overwrite", "create", "if_version", "append"])
def test_a_lost_reply_writes_once(store, how, data):
    path = store / "f" if how == "create" else store.put("f", b"old")
    options = {"if_version": store.fs.version(path)} if how == "if_version" else {"mode": how}
    store.relay.lose_reply(is_commit)
    store.fs.pipe_file(path, data, **options)
    assert store.blobs() == {"f": b"old" * (how == "append") + data}
    assert warmfs.stats().retries == 1


def test_a_lost_reply_hides_no_rival_and_deletes_no_later_write(store):
    def rival(seen):
        store.relay.hook = lambda seen: None
        store.put("f", b"theirs")
        raise ConnectionError

    store.relay.hook = rival
    with pytest.raises(FileExistsError):
        store.fs.pipe_file(store / "f", b"ours", "create")
    store.relay.lose_reply(lambda seen: seen.method == "DELETE", lambda: store.put("f", b"later"))
    store.fs.rm_file(store / "f")
    assert store.blobs() == {"f": b"later"}


def test_an_append_sends_only_its_own_bytes_and_keeps_the_attributes(store):
    path = store.put("f", DATA, metadata={"a": "1"}, content_settings=ContentSettings("text/csv"))
    store.fs.pipe_file(path, b"1", "append")
    store.relay.log.clear()
    store.fs.pipe_file(path, b"2", "append")
    assert sum(len(seen.body) + seen.sent for seen in store.relay.log) < 2000
    assert store.blobs() == {"f": DATA + b"12"}
    info = store.fs.info(path)
    assert (info["metadata"], info["content_settings"]["content_type"]) == ({"a": "1"}, "text/csv")


@pytest.mark.parametrize("lost", [False, True])
def test_an_append_blob_is_appended_to(store, lost):
    path = store.put("log", b"1", blob_type="AppendBlob")
    store.relay.lose_reply(lambda seen: lost and "appendblock" in seen.query)
    store.fs.pipe_file(path, b"2", "append")
    assert store.blobs() == {"log": b"12"}


def flip(data):
    return bytes([data[0] ^ 1]) + data[1:]


@pytest.mark.parametrize("data", [b"data", LARGE], ids=["small", "large"])
def test_a_damaged_upload_is_sent_again(store, data):
    def damage(seen):
        store.relay.hook = lambda seen: None
        seen.body = flip(seen.body)

    store.relay.hook = damage
    store.fs.pipe(store / "f", data)
    assert (store.blobs(), warmfs.stats().retries) == ({"f": data}, 1)


@pytest.mark.parametrize(
    ("data", "options"),
    [(b"small", {}), (LARGE, {"validate_content": True})],
    ids=["small", "large"],
)
def test_a_damaged_range_is_fetched_again(store, data, options):
    path, damaged = store.put("f", data), set()

    def damage(seen):
        status, headers, body = store.relay.answer(seen)
        if status == 206 and seen.headers["range"] not in damaged:
            damaged.add(seen.headers["range"])
            body = flip(body)
        return status, headers, body

    store.relay.hook = damage
    assert warmfs.filesystem("az", **store.options, **options).cat(path) == data
    assert damaged


def test_a_tree_goes_in_one_batch_with_its_markers(store):
    for name in ("d", "d/e", "d/e/empty"):  # As a hierarchical account shows its directories.
        store.put(name, b"", metadata={"hdi_isfolder": "true"})
    store.put("d/slash/", b"")
    for number in range(5):
        store.put(f"d/e/é {number}", b"x")
    assert [(i["name"], i["type"]) for i in store.fs.ls(store / "d", True)] == [
        (store / "d/e", "directory"),
        (store / "d/slash", "directory"),
    ]
    assert len(store.fs.find(store / "d")) == 5
    with pytest.raises(FileNotFoundError):
        store.fs.open(store / "d/e/empty")
    with pytest.raises(IsADirectoryError):
        store.fs.rm_file(store / "d/e/empty")
    store.fs.rm(store / "d", recursive=True)
    assert store.blobs() == {}
    changes = [seen.path for seen in store.relay.log if seen.method in ("POST", "DELETE")]
    assert [path.split("/", 3)[3:] for path in changes[:2]] == [[], ["d/e/empty"]]
    assert (len(changes), changes[-1]) == (5, f"/{ACCOUNT}/{store.name}/d")


def test_without_batches_blobs_go_one_by_one(store):
    paths = [store.put(name, b"x") for name in "abc"]
    store.relay.hook = lambda seen: (400, {}, b"") if seen.method == "POST" else None
    store.fs.rm(paths)
    assert store.blobs() == {}


def test_a_container_is_removed_only_when_it_is_empty(store):
    fs, path = store.fs, store.put("f", b"x")
    assert store.name in fs.ls("")
    with pytest.raises(OSError) as caught:
        fs._store.backend.remove_directory(store.name)
    assert caught.value.errno == errno.ENOTEMPTY
    fs.rm(store.name, recursive=True)
    with pytest.raises(FileNotFoundError, match="There is no container"):
        fs.cat(path)
    fs.mkdir(store.name)
    assert fs.ls(store.name) == []


@pytest.mark.parametrize("limit", [_changes._MAX_COPY, 0])
def test_a_copy_keeps_the_attributes_whoever_makes_it(store, monkeypatch, limit):
    monkeypatch.setattr(_changes, "_MAX_COPY", limit)
    path = store.put("f", DATA, metadata={"a": "1"}, content_settings=ContentSettings("text/csv"))
    store.fs.mv(path, store / "g")
    assert (store.blobs(), store.relay.sent) == ({"g": DATA}, 0 if limit else len(DATA))
    info = store.fs.info(store / "g")
    assert (info["metadata"], info["content_settings"]["content_type"]) == ({"a": "1"}, "text/csv")


def test_a_signature_opens_what_it_allows_and_stays_secret(store, caplog):
    caplog.set_level(logging.DEBUG, "warmfs")
    path, signature = store.put("f", b"data"), store.signature("rl")
    assert store.fs.cat(path) == b"data"

    def using(secret):
        return warmfs.filesystem("az", connection_string=connection_string(store.relay.url, secret))

    fs = using(f"SharedAccessSignature={signature}")
    assert (fs.isdir(store.name), fs.ls(store.name), fs.cat(path)) == (True, [path], b"data")
    with pytest.raises(WriteDeniedError) as denied:
        fs.pipe(path, b"new")
    with pytest.raises(UnsupportedError, match="needs an account key"):
        fs.sign(path)
    wrong_key = f"AccountKey={base64.b64encode(b'wrong').decode()}"
    for stranger in (using(f"SharedAccessSignature={store.signature('l')}"), using(wrong_key)):
        with pytest.raises(PermissionError):
            stranger.cat(path)
    shown = f"{caplog.text} {denied.value} {fs!r} {store.fs.to_json(include_password=False)}"
    assert "sig=..." in shown
    assert signature.rpartition("sig=")[2] not in shown and KEY not in shown


@pytest.fixture(scope="module")
def secure(tmp_path_factory):
    """The options for an Azurite that takes access tokens."""
    folder, authority = tmp_path_factory.mktemp("secure"), trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path(folder / "cert.pem")
    certificate.private_key_pem.write_to_path(folder / "key.pem")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    with azurite(folder, "--oauth=basic", "--cert=cert.pem", "--key=key.pem") as port:
        host = f"127.0.0.1:{port}/{ACCOUNT}"
        options = {"account_name": ACCOUNT, "account_host": host, "ca_bundle": folder / "ca.pem"}
        warmfs.filesystem("az", account_key=KEY, **options).mkdir("tokens")
        yield options


class Credential:
    """Its first token is one that the service has stopped taking."""

    calls = 0

    def get_token(self, *scopes):
        assert scopes == ("https://storage.azure.com/.default",)
        self.calls += 1
        return AccessToken(access_token(3600 if self.calls > 1 else -30), int(time.time()) + 3600)


class AsyncCredential(Credential):
    async def get_token(self, *scopes):
        return super().get_token(*scopes)


@pytest.mark.parametrize("kind", [Credential, AsyncCredential])
def test_a_token_is_renewed_once_for_all_threads(secure, kind):
    fs, top = warmfs.filesystem("az", credential=(credential := kind()), **secure), "tokens/d"
    in_threads(4, lambda n: fs.pipe(f"{top}/{n}", b"data"))
    assert fs.cat(f"{top}/0") == b"data"
    # Azurite hands out the key, but predates the SDK's way of signing with it.
    query = parse_qs(fs.sign(f"{top}/1").partition("?")[2])
    assert (query["skoid"], query["sktid"], query["sp"]) == (["me"], ["tenant"], ["r"])
    fs.rm(top, recursive=True)
    assert (fs.exists(top), credential.calls) == (False, 2)
