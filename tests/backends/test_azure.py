"""Azure's options, and the replies that Azurite never gives. tests/heavy has the rest."""

import base64
import time
from urllib.parse import parse_qs

import azure.identity
import fsspec
import pytest
from azure.core.credentials import AccessToken, AzureNamedKeyCredential, AzureSasCredential
from azure.core.exceptions import ClientAuthenticationError

import warmfs
from tests.azurite import KEY, connection_string
from tests.support import run_script
from tests.web import Server, ranged
from warmfs.front._entry import resolve

OTHER_KEY = base64.b64encode(b"other").decode()
OF_BLOB = {"ETag": '"0x1"', "x-ms-request-id": "1"}


@pytest.fixture(autouse=True)
def identities(monkeypatch):
    """Stands in for azure-identity, whose credentials would look for tokens off this machine."""
    made = []

    class Credential:
        def __init__(self, *arguments, **options):
            made.append((*arguments, options))

        def get_token(self, *scopes):
            if "exclude_cli_credential" in made[-1][-1]:
                raise ClientAuthenticationError("nothing in the chain had one")
            return AccessToken("token", int(time.time()) + 3600)

    monkeypatch.setattr(azure.identity, "DefaultAzureCredential", Credential)
    monkeypatch.setattr(azure.identity, "ClientSecretCredential", Credential)
    return made


@pytest.fixture
def service():
    with Server() as server:
        yield server


@pytest.fixture
def fs(service):
    return warmfs.filesystem("az", connection_string=connection_string(service.url), timeout=2)


def account(url="az://c", **options):
    return resolve(url, options)[0]._store.backend._client.account


def way_in(found):
    grant = found.grant(5)
    return found.key or grant.query or grant.bearer or "anonymous"


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ({"account_key": KEY}, {}, KEY),
        ({"credential": KEY}, {}, KEY),
        ({"credential": AzureNamedKeyCredential("mine", KEY)}, {}, KEY),
        ({"sas_token": "?sv=1&sig=a"}, {"ACCOUNT_KEY": KEY}, "sv=1&sig=a"),
        ({"credential": AzureSasCredential("sig=a")}, {}, "sig=a"),
        ({"client_id": "c", "client_secret": "s", "tenant_id": "t"}, {"ACCOUNT_KEY": KEY}, "token"),
        ({"client_id": "c"}, {"CLIENT_SECRET": "s", "TENANT_ID": "t"}, "token"),
        ({"anon": True}, {"ACCOUNT_KEY": KEY}, "anonymous"),
        ({}, {"ANON": "true"}, "anonymous"),
        ({}, {}, "token"),
        ({"anon": False}, {"ACCOUNT_KEY": f"{KEY}\n"}, KEY),
        ({}, {"ACCOUNT_NAME": "other", "ACCOUNT_KEY": OTHER_KEY}, "token"),
        ({}, {"CONNECTION_STRING": f"AccountName=other;AccountKey={OTHER_KEY}"}, "token"),
        ({}, {"CONNECTION_STRING": f"AccountName=mine;AccountKey={KEY}"}, KEY),
    ],
)
def test_which_credential_is_used(monkeypatch, options, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(f"AZURE_STORAGE_{name}", value)
    found = account(account_name="mine", **options)
    assert (found.url, way_in(found)) == ("https://mine.blob.core.windows.net", expected)


def test_only_equal_credentials_share_bytes():
    def identity(**options):
        return warmfs.filesystem("az", account_name="mine", **options)._store.identity

    principal = {"client_id": "c", "tenant_id": "t"}
    different = [
        *({"account_key": key} for key in (KEY, OTHER_KEY)),
        *({"sas_token": f"sig={each}"} for each in "ab"),
        *({"client_secret": each, **principal} for each in "ab"),
        {"anon": True},
        {},
    ]
    assert len({identity(**options) for options in different}) == len(different)
    assert identity(account_key=KEY) == identity(credential=KEY, blocksize=5)


def test_the_default_credential_gets_its_options_and_its_failure_says_what_to_do(identities):
    found = account(account_name="mine", exclude_cli_credential=True)
    assert identities == [({"exclude_cli_credential": True},)]
    with pytest.raises(PermissionError, match=r"az login.*anon=True.*nothing in the chain"):
        found.grant(5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs a connection_string, or an account_name"),
        ({"account_name": "a/b"}, "needs a connection_string, or an account_name"),
        ({"connection_string": "hunter2"}, "is malformed"),
        (
            {"connection_string": connection_string("http://127.0.0.1:9"), "account_name": "mine"},
            "not for the account",
        ),
        ({"account_name": "mine", "account_key": "hunter2"}, "not base64"),
        ({"account_name": "mine", "sas_token": "hunter2"}, "has no sig"),
        ({"account_name": "mine", "client_id": "c"}, "needs tenant_id and client_secret"),
        ({"account_name": "mine", "credential": 5}, "not an Azure credential"),
        ({"account_name": "mine", "anon": "no"}, "expected True or False"),
        ({"account_name": "mine", "location_mode": "secondary"}, "must be 'primary'"),
        ({"account_name": "mine", "cpk": "k"}, "no option 'cpk'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message) as caught:
        warmfs.filesystem("az", **options)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "host"),
    [
        ("abfss://c@mine.dfs.core.windows.net/d/f", "mine.blob.core.windows.net"),
        ("az://mine.blob.core.windows.net/c/d/f", "mine.blob.core.windows.net"),
        ("abfs://c@mine.dfs.core.chinacloudapi.cn/d/f", "mine.blob.core.chinacloudapi.cn"),
    ],
)
def test_a_url_can_name_the_account(url, host):
    for fs, path in (resolve(url, {"anon": True}), fsspec.url_to_fs(f"warm{url}", anon=True)):
        assert (fs._store.backend.endpoint(), path) == (f"https://{host}", "c/d/f")


def test_a_url_cannot_send_credentials_to_a_host_of_its_choice():
    assert (
        warmfs.filesystem("az", account_name="mine")._options_from_url(
            "az://c@mine.dfs.core.example.org/f"
        )
        == {}
    )


def test_a_url_of_another_account_is_refused(fs, service):
    url = "abfss://c@other.dfs.core.windows.net/f"
    with pytest.raises(ValueError, match="not for the account 'other'"):
        fs.rm(url)
    with pytest.raises(ValueError, match="another store"):
        resolve(url, {"account_name": "mine", "anon": True})
    assert service.log == []


@pytest.mark.parametrize("name", ["a\\b", "a/../b", "./a"])
def test_a_name_that_the_service_would_change_is_refused(fs, service, name):
    for call in (fs.cat_file, fs.rm_file, lambda path: fs.open(path, "wb")):
        with pytest.raises(OSError, match="Azure has no name"):
            call(f"c/{name}")
    assert service.log == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metadata": {"a-b": "1"}}, "letters, digits and _"),
        ({"metadata": {"a": "é"}}, "printable ASCII"),
        ({"encryption_scope": "s"}, "not supported"),
    ],
)
def test_a_write_refuses_what_it_cannot_honour(fs, options, message):
    for mode in ("wb", "ab"):
        with pytest.raises(ValueError, match=message):
            fs.open("c/f", mode, **options)


def test_a_login_page_is_not_the_service(fs, service):
    service.hook = lambda seen: (200, {"ETag": '"1"'}, b"<html>Sign in</html>")
    for call in (fs.cat_file, fs.info, fs.ls, fs.rm_file, lambda path: fs.pipe(path, b"x")):
        with pytest.raises(OSError, match="did not answer as Azure Storage does"):
            call("c/f")


def test_a_hierarchical_accounts_listing_in_pages(fs, service):
    def blob(name, more=""):
        fields = "<Etag>0x1</Etag><Content-Length>0</Content-Length>"
        return f"<Blob>{name}<Properties>{fields}</Properties>{more}</Blob>"

    pages = {
        "": (blob("<Name>d</Name>", "<Metadata><hdi_isfolder>true</hdi_isfolder></Metadata>"), "2"),
        "2": ("", "3"),
        "3": (blob('<Name Encoded="true">d/%01</Name>', "<Metadata />"), ""),
    }

    def answer(seen):
        blobs, marker = pages[parse_qs(seen.query).get("marker", [""])[0]]
        body = f"<Blobs>{blobs}</Blobs><NextMarker>{marker}</NextMarker>"
        return 200, {}, f"\ufeff<EnumerationResults>{body}</EnumerationResults>".encode()

    service.hook = answer
    found = fs.find("c/", withdirs=True, detail=True)
    assert [(name, info["type"]) for name, info in found.items()][1:] == [
        ("c/d", "directory"),
        ("c/d/\x01", "file"),
    ]


def test_a_kept_version_is_read_by_its_id(service):
    def answer(seen):
        version = parse_qs(seen.query).get("versionid", ["new"])[0]
        return ranged(seen, version.encode(), OF_BLOB | {"x-ms-version-id": version})

    service.hook = answer
    options = {"connection_string": connection_string(service.url), "version_aware": True}
    fs, old = warmfs.filesystem("az", **options), "2026-01-01T00:00:00.1Z"
    assert fs.cat_file(f"c/f?versionid={old}") == fs.cat_file("c/f", version_id=old) == old.encode()
    assert fs.info(f"c/f?versionid={old}")["version_id"] == old


def test_a_hash_is_asked_for_only_of_ranges_that_the_service_hashes(service):
    data = bytes(40 << 20)
    service.hook = lambda seen: ranged(seen, data, OF_BLOB)
    fs = warmfs.filesystem("az", connection_string=connection_string(service.url), cache=False)
    assert fs.cat_file("c/f") == data
    sizes = [s.sent for s in service.log if "x-ms-range-get-content-md5" in s.headers]
    assert max(sizes, default=0) <= 4 << 20
    with pytest.raises(OSError, match="no MD5 of the range"):
        warmfs.open("az://c/f", **fs.storage_options, validate_content=True).read()


def test_register_leaves_azure_to_adlfs():
    before = dict(fsspec.registry)
    warmfs.register()
    taken = {name for name, cls in fsspec.registry.items() if before.get(name) is not cls}
    assert taken == {"gs", "gcs", "s3", "s3a"}


@pytest.mark.slow
def test_without_the_sdk_the_error_names_the_extra():
    script = """
        import sys, warmfs
        sys.modules["azure"] = None
        assert "az" in warmfs.plugins.schemes()
        try:
            warmfs.filesystem("az", account_name="mine", anon=True)
        except ImportError as error:
            print(error)
    """
    assert "pip install 'warmfs[azure]'" in run_script(script)
