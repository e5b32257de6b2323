"""Whose credentials `token=` names, decided once and without the network.

Files are read here and never again, so that the identity under which bytes are cached and the
credentials that fetched them cannot drift apart.
"""

import json
import os
import re
import secrets
import socket
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

from warmfs._util.freeing import random_name

Kind = Literal["anonymous", "bearer", "info", "object", "saved", "machine", "cloud"]

LOG_IN = (
    "Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS to a key "
    "file, or pass token=."
)


@dataclass(frozen=True)
class Principal:
    kind: Kind
    """"machine" is the metadata server as a last resort, and "cloud" is the same by request."""
    value: Any = field(default=None, repr=False)
    """The access token, the parsed key file, the Credentials, or gcsfs's token cache."""
    ambient: bool = False
    """Found in the environment, which may then supply the project too."""
    optional: bool = False
    """Go on anonymously if there turn out to be no credentials."""

    def identity(self) -> str:
        """Equal only where the store must see the same caller. May hold secrets."""
        match self.kind:
            case "info":
                return json.dumps([self.value, _federation_proof(self.value)], sort_keys=True)
            case "object":
                return _object_identity(self.value)
            case "saved":
                return f"saved {self.value.hex()} {self.optional and _machine()}"
            case "machine" | "cloud":
                return f"{self.kind} {self.optional} {_machine()}"
            case _:
                return f"{self.kind} {self.value}"


def find_principal(token: object, emulated: bool) -> Principal:
    """Interpret gcsfs's `token=`. Raises `ValueError` for one that cannot work."""
    if isinstance(token, os.PathLike):
        return Principal("info", _load(os.fspath(token), "token"))
    if isinstance(token, Mapping):
        return Principal("info", _checked(json.loads(json.dumps(dict(token))), "token"))
    if isinstance(token, str):
        return _from_text(token)
    if token is None:
        if emulated:
            return Principal("anonymous")
        return _default_file() or _saved(optional=True) or Principal("machine", None, True, True)
    if type(token).__name__ == "AnonymousCredentials":
        return Principal("anonymous")
    if hasattr(token, "refresh") and hasattr(token, "apply"):
        return Principal("object", token)
    raise ValueError(f"token cannot be of type {type(token).__name__}")


def _from_text(token: str) -> Principal:
    if token == "anon":
        return Principal("anonymous")
    if token == "google_default":
        return _default_file() or Principal("machine", ambient=True)
    if token == "cloud":
        return Principal("cloud", ambient=True)
    if token == "cache":
        if saved := _saved(optional=False):
            return saved
        raise ValueError(f"token='cache', but gcsfs has saved no tokens. {LOG_IN}")
    if token in ("browser", "token"):
        raise ValueError(f"token={token!r} is unsupported. {LOG_IN}")
    if token.lstrip().startswith("{"):
        return Principal("info", _parse(token, "token"))
    path = os.path.expanduser(token)
    if os.path.exists(path) or token.endswith(".json"):
        return Principal("info", _load(path, "token"))
    if not re.fullmatch(r"[\w-][\w.~+/=-]*", token, re.ASCII):
        raise ValueError("token is neither an existing file nor an access token")
    return Principal("bearer", token)


def _default_file() -> Principal | None:
    """The key file that google-auth would use."""
    if path := os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
        return Principal("info", _load(path, "GOOGLE_APPLICATION_CREDENTIALS"), ambient=True)
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser("~/.config/gcloud")
    path = os.path.join(folder, "application_default_credentials.json")
    return Principal("info", _load(path, path), ambient=True) if os.path.isfile(path) else None


def _saved(optional: bool) -> Principal | None:
    try:
        with open(os.path.expanduser("~/.gcs_tokens"), "rb") as file:
            return Principal("saved", file.read(), optional, optional)
    except OSError:
        return None


def _load(path: str, source: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            return _parse(file.read(), source)
    except OSError as error:
        # Not FileNotFoundError, which would say that an object is missing. Not the path, since
        # people paste keys where a path belongs.
        raise ValueError(f"cannot read the file that {source} names: {error.strerror}") from None


def _parse(text: str | bytes, source: str) -> dict[str, Any]:
    try:
        info = json.loads(text)
    except ValueError:
        info = None
    return _checked(info, source)


def _checked(info: object, source: str) -> dict[str, Any]:
    if not isinstance(info, dict) or not {"type", "private_key", "refresh_token"} & info.keys():
        raise ValueError(f"{source} does not hold Google credentials in JSON")
    return info


def _machine() -> str:
    """What decides the answer of a metadata server: containers on one host may differ."""
    facts = [socket.gethostname(), str(os.getuid())]
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        facts += [boot.read(), os.readlink("/proc/self/ns/net")]
    names = sorted(name for name in os.environ if name.startswith(("GCE_METADATA", "NO_GCE")))
    return json.dumps(facts + [f"{name}={os.environ[name]}" for name in names])


def _federation_proof(info: Mapping[str, Any]) -> object:
    """What identifies the caller behind a federation file, or None for other credentials.

    Such a file only says where to find the proof of identity.
    """
    if isinstance(inner := info.get("source_credentials"), Mapping):
        return _federation_proof(inner)
    source = info.get("credential_source")
    if source is None:
        return None
    with suppress(OSError, KeyError, TypeError), open(source["file"], "rb") as file:
        return file.read().hex()
    return secrets.token_hex(16)  # A program or a server decides, so nothing is shared.


def _object_identity(credentials: Any) -> str:
    from google.auth import compute_engine, crypt
    from google.oauth2 import credentials as user
    from google.oauth2 import service_account

    # Exact types only, since a subclass could refresh into any identity.
    kind = type(credentials)
    if kind is service_account.Credentials and isinstance(credentials.signer, crypt.RSASigner):
        # The address is public. A signature, which is deterministic, shows that the key is held.
        proof = credentials.sign_bytes(b"warmfs identity").hex()
        subject = getattr(credentials, "_subject", None)
        return f"key {credentials.service_account_email} {subject} {credentials.scopes} {proof}"
    if kind is user.Credentials and credentials.refresh_token:
        return f"user {credentials.client_id} {credentials.refresh_token} {credentials.scopes}"
    if kind is compute_engine.Credentials:
        return f"account {credentials.service_account_email} {credentials.scopes} {_machine()}"
    try:
        return random_name(credentials)
    except TypeError:
        return secrets.token_hex(16)
