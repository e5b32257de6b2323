"""s3fs's rarely used methods, which go through boto3."""

import errno
from collections.abc import Mapping
from typing import Any

from warmfs._core.tree.namespace import bulk
from warmfs.front._async import awaitable
from warmfs.front._compat.cloud import CloudMethods

_IN_FLIGHT = 10  # As many as boto3 has connections.
_READ_ONLY = ("get_", "head_", "list_", "select_")


class OfficialClientCalls(CloudMethods):
    def call_s3(self, method: str, *defaults: Mapping[str, Any], **params: Any) -> Any:
        """Call a method of `client`, and raise its errors as `OSError`s.

        Of `s3_additional_kwargs` and `defaults`, it gets the parameters that it takes.
        """
        from botocore import exceptions

        from warmfs.filesystems.s3._errors import RefusalError
        from warmfs.filesystems.s3._options import parse_params

        client = self.client
        if (operation := client.meta.method_to_api_mapping.get(method)) is None:
            raise ValueError(f"S3 has no operation {method!r}")
        shape = client.meta.service_model.operation_model(operation).input_shape
        names = ("s3_additional_kwargs", "requester_pays", "acl")
        shared = parse_params({name: self._options.get(name) for name in names})
        for each in defaults:
            shared.update(each)
        taken = {name: shared[name] for name in shared if shape and name in shape.members}
        params = {name: value for name, value in (taken | params).items() if value is not None}
        path = "/".join(str(params[name]) for name in ("Bucket", "Key") if name in params)
        try:
            return getattr(client, method)(**params)
        except exceptions.ClientError as error:
            raise RefusalError.of_parsed(error.response).error(path)  # noqa: B904 - it has a cause.
        except exceptions.ParamValidationError as error:
            # The rest of its message quotes values, and one may be an encryption key.
            raise ValueError(str(error).partition(", value: ")[0]) from None
        except exceptions.BotoCoreError as error:
            raise OSError(errno.EIO, str(error), path) from None
        finally:
            if not method.startswith(_READ_ONLY):
                self._store.forget_all()

    def chmod(self, path: Any, acl: str, recursive: bool = False, **kwargs: Any) -> None:
        """Give a canned ACL to a file or a bucket, and with `recursive` to all files below."""
        bucket, key, revision = self.split_path(path)
        kind = "Object" if key else "Bucket"
        shape = self.client.meta.service_model.shape_for(f"{kind}CannedACL")
        if acl not in shape.enum:
            raise ValueError(f"acl must be one of {', '.join(shape.enum)}, not {acl!r}")

        def change(key: str) -> None:
            self.call_s3(
                "put_object_acl", kwargs, Bucket=bucket, Key=key, ACL=acl, VersionId=revision
            )

        if recursive and not revision:
            keys = [self._split_bucket(name)[1] for name in self.find(path, refresh=True)]
            for _ in bulk.map(change, keys, _IN_FLIGHT):
                pass
        elif key:
            change(key)
        if not key:
            self.call_s3("put_bucket_acl", kwargs, Bucket=bucket, ACL=acl)

    def is_bucket_versioned(self, bucket: str) -> bool:
        reply = self.call_s3("get_bucket_versioning", Bucket=self._strip_protocol(bucket))
        return bool(reply.get("Status") == "Enabled")

    def make_bucket_versioned(self, bucket: str, versioned: bool = True) -> Any:
        return self.call_s3(
            "put_bucket_versioning",
            Bucket=self._strip_protocol(bucket),
            VersioningConfiguration={"Status": "Enabled" if versioned else "Suspended"},
        )

    def list_multipart_uploads(self, bucket: str) -> list[dict[str, Any]]:
        """The uploads that have been neither completed nor aborted."""
        uploads: list[dict[str, Any]] = []
        markers: dict[str, str | None] = {}
        name, seen = self._strip_protocol(bucket), set()
        while True:
            page = self.call_s3("list_multipart_uploads", markers, Bucket=name)
            uploads += page.get("Uploads", ())
            if not page.get("IsTruncated"):
                return uploads
            markers = {each: page.get(f"Next{each}") for each in ("KeyMarker", "UploadIdMarker")}
            if (place := tuple(markers.values())) in seen:
                raise OSError(errno.EPROTO, "The store's listing repeats a page token", name)
            seen.add(place)

    def abort_mpu(self, bucket: str, key: str, mpu: str) -> None:
        name = self._strip_protocol(bucket)
        self.call_s3("abort_multipart_upload", Bucket=name, Key=key, UploadId=mpu)

    def clear_multipart_uploads(self, bucket: str) -> None:
        """Abort every unfinished upload, also those that other programs are still sending."""
        for upload in self.list_multipart_uploads(bucket):
            self.abort_mpu(bucket, upload["Key"], upload["UploadId"])

    _call_s3, _chmod, _abort_mpu = awaitable("call_s3"), awaitable("chmod"), awaitable("abort_mpu")
    _is_bucket_versioned = awaitable("is_bucket_versioned")
    _make_bucket_versioned = awaitable("make_bucket_versioned")
    _list_multipart_uploads = awaitable("list_multipart_uploads")
    _clear_multipart_uploads = awaitable("clear_multipart_uploads")
