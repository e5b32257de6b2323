import pytest

import warmfs.testing


class TestSQLite(warmfs.testing.BackendConformance):
    @pytest.fixture
    def url(self):
        return "sqlite://tests"

    @pytest.fixture
    def storage_options(self, tmp_path):
        return {"database": tmp_path / "files.db"}
