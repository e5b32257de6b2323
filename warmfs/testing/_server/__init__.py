"""A local stand-in for Google Cloud Storage, written from the service's documentation.

A request goes one way: `_wire` reads it, `_routes` names it, `_service` logs it and applies faults
and access control, and a handler in `_json_api`, `_folders`, `_downloads`, `_uploads` or `_xml_api`
answers it from the `_store`. Only `_wire` touches a socket.
"""

from warmfs.testing._server._faults import Fault
from warmfs.testing._server._link import Link
from warmfs.testing._server._messages import Request
from warmfs.testing._server._process import ServerProcess
from warmfs.testing._server._server import GCSServer

__all__ = ["Fault", "GCSServer", "Link", "Request", "ServerProcess"]
