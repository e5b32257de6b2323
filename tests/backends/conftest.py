import pytest

from warmfs._util.extension import transport_problem
from warmfs.plugins._http import connection, transport
from warmfs.plugins._http.pool import ConnectionPool


@pytest.fixture(params=["native", "pycurl"])
def pool(request, monkeypatch):
    """Runs a test on the C extension and on the fallback, with connections of its own."""
    if request.param == "pycurl":
        monkeypatch.setattr(connection, "transport_problem", lambda: "a test says so")
    elif problem := transport_problem():
        pytest.skip(f"no C extension: {problem}")
    monkeypatch.setattr(transport, "connections", pool := ConnectionPool())
    yield pool
    for slot in pool._idle_slots():
        slot.disconnect()
