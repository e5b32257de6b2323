"""The simulated store, answering Azure's reads. Azurite is too slow to fill the link."""

import base64
import hashlib

from benchmarks.stores.simulated import Simulated
from warmfs.testing import GCSServer, Link


class SimulatedAzure(Simulated):
    def __init__(self, link: Link | None, tls: bool) -> None:
        super().__init__(link, tls)
        self.server.run(_speak_azure)


def _speak_azure(server: GCSServer) -> None:
    """Runs in the server's process. A read of a blob differs from the XML API's only in headers."""
    serve = server._service.serve

    def translated(request, body):
        if span := request.headers.pop("x-ms-range", None):
            request.headers["range"] = span
        request.headers.pop("authorization", None)
        reply, fault = serve(request, body)
        if reply:
            reply.headers.update({"x-ms-request-id": "0", "x-ms-blob-type": "BlockBlob"})
            if "x-ms-range-get-content-md5" in request.headers and reply.status == 206:
                digest = hashlib.md5(b"".join(reply.body)).digest()
                reply.headers["Content-MD5"] = base64.b64encode(digest).decode()
        return reply, fault

    server._service.serve = translated
