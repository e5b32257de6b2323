"""What the checks need of GCS and S3 beyond the interface of a backend."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from warmfs.cli._check._redaction import Redactor
from warmfs.cli._check._scratch import Remnant, Scratch
from warmfs.cli._places import Place
from warmfs.filesystems.gcs._backend import GCSBackend
from warmfs.filesystems.s3._backend import S3Backend
from warmfs.plugins import Writer


def scratch_for(place: Place, redactor: Redactor) -> Scratch:
    backend = place.storage.store.backend
    if isinstance(backend, S3Backend):
        return _S3Scratch(place, redactor)
    return _GCSScratch(place) if isinstance(backend, GCSBackend) else Scratch(place)


class _GCSScratch(Scratch):
    backend: GCSBackend

    def kept_versions(self) -> list[Remnant]:
        delete = partial(self.store.call, self.backend.delete)
        return [
            Remnant(stat.path, partial(delete, stat.path, str(stat.details["generation"])))
            for stat in self.backend.list_versions(self.top, recursive=True)
            if not (stat.is_dir or stat.details["IsLatest"])
        ]


class _S3Scratch(Scratch):
    """On most stores the backend checks a condition itself, with a HEAD, just before it commits.

    That would hide a store that ignores the condition. So the backend gets a botocore session whose
    event handler lets a rival in between the HEAD and the commit.
    """

    backend: S3Backend
    backend_looks_first = True

    def __init__(self, place: Place, redactor: Redactor) -> None:
        from botocore.session import Session

        self._rivals: list[Callable[[], object]] = []
        self._upload_keys: set[str] = set()
        given = dict(place.fs.storage_options)
        session: Any = Session(profile=given.get("profile"))
        for operation in ("PutObject", "CompleteMultipartUpload"):
            session.register(f"before-call.s3.{operation}", self._before_commit)
        session.register("before-parameter-build.s3.CreateMultipartUpload", self._note_upload)
        # The headers show which keys botocore has found, and a store may quote them in an error.
        session.register("before-send.s3", lambda request, **_: redactor.learn(_text(request)))
        # With `local_expiry_check`, the store would not be asked to pin a read.
        ours = {"session": session, "profile": None, "local_expiry_check": False}
        super().__init__(replace(place, fs=type(place.fs)(**given | ours)))
        self._bucket, self._key = self.backend.split_bucket(self.top)
        self._payer = {"RequestPayer": "requester"} if given.get("requester_pays") else {}

    def _before_commit(self, **_: Any) -> None:
        if self._rivals:
            self._rivals.pop()()

    def _note_upload(self, params: dict[str, Any], **_: Any) -> None:
        self._upload_keys.add(params["Key"])

    def commit_after(self, rival: Callable[[], object], writer: Writer) -> None:
        self._rivals.append(rival)
        try:
            writer.commit()
        finally:
            self._rivals.clear()

    def unfinished_uploads(self) -> list[Remnant]:
        """Asks for each key by itself, since MinIO lists no uploads for a mere prefix."""
        return [
            self._remnant("abort_multipart_upload", upload, "UploadId")
            for key in sorted(self._upload_keys)
            for upload in self._list("list_multipart_uploads", key, "Uploads")
            if upload["Key"] == key
        ]

    def kept_versions(self) -> list[Remnant]:
        """A delete marker counts as a version."""
        listed = partial(self._list, "list_object_versions", f"{self._key}/")
        old = [version for version in listed("Versions") if not version.get("IsLatest")]
        # The markers go last, since removing one brings back the version below it.
        entries = (*old, *listed("DeleteMarkers"))
        return [self._remnant("delete_object", entry, "VersionId") for entry in entries]

    def _list(self, operation: str, prefix: str, field: str) -> list[dict[str, Any]]:
        paginator = self.backend.official_client().get_paginator(operation)
        with _as_os_errors():
            pages = paginator.paginate(Bucket=self._bucket, Prefix=prefix, **self._payer)
            return [entry for page in pages for entry in page.get(field, ())]

    def _remnant(self, operation: str, entry: dict[str, Any], id_field: str) -> Remnant:
        def remove() -> None:
            call = getattr(self.backend.official_client(), operation)
            with _as_os_errors():
                target = {"Bucket": self._bucket, "Key": entry["Key"], id_field: entry[id_field]}
                call(**target, **self._payer)

        return Remnant(f"{self._bucket}/{entry['Key']}", remove)


def _text(request: Any) -> dict[str, str]:
    """A request's headers, of which botocore has encoded some."""
    return {
        name: value.decode("latin-1") if isinstance(value, bytes) else value
        for name, value in request.headers.items()
    }


@contextmanager
def _as_os_errors() -> Iterator[None]:
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except ClientError as error:
        raise OSError(str(error)) from error
    except BotoCoreError as error:  # No reply, after boto3's own retries.
        raise TimeoutError(str(error)) from error
