"""Hierarchical buckets, and the limit on writes to one name."""

import pytest
from google.api_core.exceptions import TooManyRequests

FOLDERS = "/storage/v1/b/tree/folders"


@pytest.fixture
def tree(server, client):
    bucket = client.bucket("tree")
    bucket.hierarchical_namespace_enabled = True
    bucket.iam_configuration.uniform_bucket_level_access_enabled = True
    bucket.create()
    for name in ("a/b/c", "a/d", "e"):
        bucket.blob(name).upload_from_string("x")
    return bucket


def test_folders_outlive_their_objects_and_show_only_on_request(server, client, tree, ask):
    assert client.get_bucket("tree").hierarchical_namespace_enabled
    assert ask("GET", "/storage/v1/b/tree/storageLayout").json()["hierarchicalNamespace"]["enabled"]
    tree.blob("a/b/c").delete()
    assert server.folders("tree") == ["a/", "a/b/"]
    for prefix, wanted, found in [("a/", False, set()), ("a/", True, {"a/b/"}), ("", True, {"a/"})]:
        blobs = tree.list_blobs(
            prefix=prefix, delimiter="/", include_folders_as_prefixes=wanted, page_size=1
        )
        assert (len(list(blobs)), blobs.prefixes) == (1, found)


def test_a_move_creates_folders(server, tree):
    pytest.importorskip("google.cloud.storage", minversion="3.1")  # For `move_blob`.
    tree.move_blob(tree.blob("e"), "f/g/e")
    assert server.folders("tree") == ["a/", "a/b/", "f/", "f/g/"]


def test_folders_are_created_listed_and_deleted(server, tree, ask):
    assert ask("POST", FOLDERS, {"name": "x/y/"}).status == 400
    assert ask("POST", f"{FOLDERS}?recursive=true", {"name": "x/y"}).json()["name"] == "x/y/"
    assert ask("POST", FOLDERS, {"name": "x/"}).status == 409
    page = ask("GET", f"{FOLDERS}?prefix=x/&pageSize=1").json()
    rest = ask("GET", f"{FOLDERS}?prefix=x/&pageToken={page['nextPageToken']}").json()
    assert [item["name"] for item in page["items"] + rest["items"]] == ["x/", "x/y/"]
    names = ["x%2F", "a%2Fb%2F", "x%2Fy%2F", "x%2F", "x%2F"]
    assert [ask("DELETE", f"{FOLDERS}/{n}").status for n in names] == [409, 409, 204, 204, 404]
    assert ask("GET", "/storage/v1/b/data/folders").status == 409


def test_a_rename_is_an_operation(server, tree, ask):
    def rename(source, target):
        return ask("POST", f"{FOLDERS}/{source}%2F/renameTo/folders/{target}%2F")

    refused = [("no", "z"), ("a%2Fb", "a"), ("a", "a%2Fz"), ("a", "no%2Fz")]
    assert [rename(*pair).status for pair in refused] == [404, 409, 400, 400]
    identifier = rename("a", "z").json()["name"].rpartition("/")[2]
    operation = ask("GET", f"/storage/v1/b/tree/operations/{identifier}").json()
    assert (operation["done"], operation["response"]["name"]) == (True, "z/")
    assert (server.names("tree"), server.folders("tree")) == (["e", "z/b/c", "z/d"], ["z/", "z/b/"])


def test_writes_to_one_name_can_be_limited(server, bucket):
    server.create_bucket("data", write_interval=3600)
    for name in "ab":
        bucket.blob(name).upload_from_string("first")
    with pytest.raises(TooManyRequests):
        bucket.blob("a").upload_from_string("second", retry=None)
    server.put("data", "b", b"set up")
    assert (server.get("data", "a"), server.get("data", "b")) == (b"first", b"set up")
