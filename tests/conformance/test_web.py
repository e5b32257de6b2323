"""The conformance suite, on every kind of web server."""

from urllib.parse import unquote

import pytest

import warmfs.testing
from tests.web import KINDS_OF_SITE, Site


@pytest.fixture(scope="module", params=KINDS_OF_SITE)
def site(request):
    with Site(**KINDS_OF_SITE[request.param]) as site:
        yield site


class TestHTTP(warmfs.testing.BackendConformance):
    @pytest.fixture
    def url(self, site):
        return site.url

    @pytest.fixture
    def put_file(self, site):
        return lambda path, data: site.put(unquote(path.partition("/")[2]), data)
