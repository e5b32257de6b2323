"""Creating a bucket from the keywords of gcsfs's `mkdir`."""

import errno
from collections.abc import Mapping
from typing import Any

from warmfs.errors import os_error
from warmfs.filesystems.gcs._client import Client
from warmfs.filesystems.gcs._replies import acknowledged
from warmfs.plugins._http import Response
from warmfs.plugins.toolkit import repeat


def make_bucket(client: Client, name: str, options: Mapping[str, Any]) -> None:
    if not name:
        raise os_error(errno.EEXIST, name)
    rest = {key: value for key, value in options.items() if value is not None}
    query = {
        "project": client.project("creating a bucket"),
        "predefinedAcl": rest.pop("acl", None),
        "predefinedDefaultObjectAcl": rest.pop("default_acl", None),
        "enableObjectRetention": "true" if rest.pop("enable_object_retention", 0) else None,
    }
    fields = {
        "name": name,
        "location": rest.pop("location", client.options.default_location),
        "versioning": {"enabled": True} if rest.pop("enable_versioning", 0) else None,
        "iamConfiguration": rest.pop("iam_configuration", None),
    }
    if zone := rest.pop("placement", None):
        fields |= {"customPlacementConfig": {"dataLocations": [zone]}, "storageClass": "RAPID"}
    if rest.pop("enable_hierarchical_namespace", False) or zone:
        # A hierarchical bucket must have uniform access.
        uniform = {"uniformBucketLevelAccess": {"enabled": True}}
        fields["iamConfiguration"] = {**(fields["iamConfiguration"] or {}), **uniform}
        fields["hierarchicalNamespace"] = {"enabled": True}
    if fields["iamConfiguration"]:  # As in gcsfs: uniform access would refuse an ACL.
        query |= {"predefinedAcl": None, "predefinedDefaultObjectAcl": None}
    # As in gcsfs, the remaining keywords are fields of the bucket resource.
    body = {**rest, **{key: value for key, value in fields.items() if value is not None}}

    def send() -> Response:
        response = client.send("POST", "/storage/v1/b", query, body)
        if response.status == 409 and b"not available" in response.body:
            raise OSError(errno.EEXIST, "someone else has a bucket of this name", name)
        return response

    response, in_doubt = repeat(client.retry, send)
    if response.status != 409:
        acknowledged(client, client.resource(response, name), name, name)
    elif not in_doubt:
        raise os_error(errno.EEXIST, name)
