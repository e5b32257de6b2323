"""Calls to huggingface_hub, and the errors that they and downloads end in.

Its client has locks that a signal handler could find taken, and no timeouts, so every call is
shielded.
"""

import errno
import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TypeVar

from huggingface_hub import HfApi, constants, errors, get_token
from huggingface_hub.hf_api import RepoFile, RepoFolder

from warmfs.errors import TransientError
from warmfs.filesystems.hf._paths import HubPath
from warmfs.plugins import FileStat
from warmfs.plugins.toolkit import Response, shielded

T = TypeVar("T")

COMMIT = re.compile(r"[0-9a-f]{40}")
_PAGE = 1000
_LONGEST_IDLE_SECONDS = 30.0
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


class Hub:
    """The Hub's API. In each method, `seconds` is the timeout of one request."""

    def __init__(self, endpoint: str | None, token: bool | str | None) -> None:
        self._api, self._token = HfApi(endpoint=endpoint and endpoint.rstrip("/")), token
        self.endpoint: str = self._api.endpoint

    def find_token(self) -> str:
        """The token to send, as huggingface_hub chooses it. Empty for none."""
        if isinstance(self._token, str):
            return self._token.strip()
        if self._token is False or (not self._token and constants.HF_HUB_DISABLE_IMPLICIT_TOKEN):
            return ""
        if not (found := get_token()) and self._token:
            raise PermissionError(errno.EACCES, f"token=True, but there is no token: {_LOG_IN}")
        return found or ""

    def commit(self, where: HubPath, token: str, seconds: float) -> str:
        def ask() -> str:
            info = self._api.repo_info(
                where.repository,
                revision=where.revision,
                repo_type=where.kind,
                expand=["sha"],  # type: ignore[arg-type]
                token=token or False,
            )
            if not (info.sha and COMMIT.fullmatch(info.sha)):
                raise ValueError("it names no commit")
            return info.sha

        return self._call(ask, where, seconds)

    def stat(self, where: HubPath, commit: str, token: str, seconds: float) -> FileStat | None:
        def ask() -> FileStat | None:
            found = self._api.get_paths_info(
                where.repository,
                [where.name],
                revision=commit,
                repo_type=where.kind,
                token=token or False,
            )
            return next((_describe(where, commit, e) for e in found if e.path == where.name), None)

        return self._call(ask, where, seconds)

    def entries(
        self, where: HubPath, commit: str, recursive: bool, token: str, seconds: float
    ) -> list[FileStat]:
        """Empty if `where` is not a folder."""

        def listing() -> Iterator[FileStat]:
            try:
                for entry in self._api.list_repo_tree(
                    where.repository,
                    where.name or None,
                    recursive=recursive,
                    revision=commit,
                    repo_type=where.kind,
                    token=token or False,
                ):
                    yield _describe(where, commit, entry)
            except errors.EntryNotFoundError:
                return

        rest, found = listing(), []
        while page := self._call(lambda: list(islice(rest, _PAGE)), where, seconds):
            found += page
        return found

    def _call(self, job: Callable[[], T], where: HubPath, seconds: float) -> T:
        path = where.path
        try:
            return shielded(job, min(seconds, _LONGEST_IDLE_SECONDS))
        except errors.HfHubHTTPError as error:
            headers = {name.lower(): value for name, value in error.response.headers.items()}
            raise self.error(Response(error.response.status_code, headers), where) from None
        except errors.HFValidationError as error:
            raise OSError(errno.ENOENT, f"No such repository: {error}", path) from None
        except errors.OfflineModeIsEnabled:
            raise OSError(errno.ENETDOWN, "HF_HUB_OFFLINE is set", path) from None
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            problem = f"{self.endpoint} did not answer as the Hub does ({error!r})"
            raise OSError(errno.EPROTO, problem, path) from None
        # huggingface_hub's network errors have different types in different versions.
        except Exception as error:
            raise TransientError(f"{self.endpoint}: {error}") from None

    def error(self, response: Response, where: HubPath) -> OSError:
        path, page = where.path, where.top.partition("@")[0]
        code, status = response.headers.get("x-error-code"), response.status
        message = response.headers.get("x-error-message", "")
        if code == "GatedRepo":
            advice = f"ask for access at {self.endpoint}/{page}, and {_LOG_IN}"
            return OSError(errno.EACCES, f"The repository is gated: {advice}", path)
        if code == "RevisionNotFound":
            return OSError(errno.ENOENT, f"The repository has no revision {where.revision!r}", path)
        if status == 401 and "credentials" in message:
            return OSError(errno.EACCES, f"The Hub rejects the token: {_LOG_IN}", path)
        # To a stranger, the Hub says 401 of a missing repository and of a private one alike.
        if code == "RepoNotFound" or (status == 401 and message):
            problem = f"There is no {where.kind} {where.repository!r}, or it is private"
            return OSError(errno.ENOENT, f"{problem}; in that case, {_LOG_IN}", path)
        if response.transient and (pause := response.retry_after):
            problem = f"HTTP {status}: the Hub's rate limit asks for a pause of {pause} s"
            return TransientError(problem, throttled=True, status=status, retry_after=pause)
        return response.error(path, message)


def _describe(where: HubPath, commit: str, entry: RepoFile | RepoFolder) -> FileStat:
    """A file's version is its id in git, so it keeps its cached blocks from commit to commit."""
    path = f"{where.top}/{entry.path}"
    if isinstance(entry, RepoFolder):
        return FileStat(path, is_dir=True, details={"tree_id": entry.tree_id, "commit": commit})
    lfs = entry.lfs and {
        "size": entry.lfs.size,
        "sha256": entry.lfs.sha256,
        "pointer_size": entry.lfs.pointer_size,
    }
    details = {"blob_id": entry.blob_id, "lfs": lfs, "commit": commit}
    return FileStat(path, int(entry.size), entry.blob_id, details=details)
