import pytest


class Bucket:
    """Puts files in the folder gs://bucket/run."""

    url = "gs://bucket/run"

    def __init__(self, server):
        self._server = server

    def put(self, files):
        for name, data in files.items():
            self._server.put("bucket", f"run/{name}", data)
        self._server.clear_log()
        return self.url


class Folder:
    def __init__(self, path):
        self._path = path
        self.url = str(path)

    def put(self, files):
        for name, data in files.items():
            (self._path / name).parent.mkdir(parents=True, exist_ok=True)
            (self._path / name).write_bytes(data)
        return self.url


@pytest.fixture
def bucket(server, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    return Bucket(server)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "run")


@pytest.fixture(params=["bucket", "folder"])
def store(request):
    return request.getfixturevalue(request.param)
