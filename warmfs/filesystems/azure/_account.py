"""From adlfs's options to an account and its credentials. The Azure SDK parses and signs.

The SDK documents no way to sign another client's request with an account key. So a key is turned
into a short-lived shared access signature, and requests carry that.
"""

import asyncio
import inspect
import json
import os
import re
import time
from collections.abc import Mapping
from datetime import UTC, datetime
from errno import EACCES
from typing import Any, NamedTuple

from azure.core.credentials import AzureNamedKeyCredential, AzureSasCredential
from azure.core.exceptions import ServiceRequestError, ServiceResponseError
from azure.storage.blob import BlobServiceClient, generate_account_sas

from warmfs.errors import TransientError
from warmfs.plugins.toolkit import RenewingToken

_SCOPE = "https://storage.azure.com/.default"
_SIGNATURE_SECONDS = 3600
CLOCK_SKEW_SECONDS = 900
"""How early a signature starts. The service allows the same skew with an account key."""

_SECRETS = ("connection_string", "credential", "account_key", "sas_token", "client_id")
_FROM_ENVIRONMENT = (
    "connection_string", "account_key", "sas_token", "client_id", "client_secret", "tenant_id",
)  # fmt: skip
# The variables that choose the identity of azure-identity's default credential.
_PRINCIPAL_VARIABLES = (
    "AZURE_CLIENT_CERTIFICATE_PATH", "AZURE_CLIENT_ID", "AZURE_CLIENT_SECRET", "AZURE_CONFIG_DIR",
    "AZURE_FEDERATED_TOKEN_FILE", "AZURE_TENANT_ID", "AZURE_TOKEN_CREDENTIALS", "AZURE_USERNAME",
)  # fmt: skip


class Grant(NamedTuple):
    """A request's credentials: a shared access signature for its query, or a bearer token."""

    query: str = ""
    bearer: str = ""

    def __repr__(self) -> str:
        return "Grant(...)"


class Account:
    """`options` name the account and its credentials. `chain` is for the default credential."""

    def __init__(self, options: Mapping[str, Any], chain: Mapping[str, Any]) -> None:
        given = _with_environment({k: v for k, v in options.items() if v not in (None, "")})
        self.url, self.name, self._credential = _locate(given)
        self.identity: str | None = None
        """None if the user gave a credential object, whose identity cannot be known."""
        self._loop: tuple[int, asyncio.AbstractEventLoop] | None = None
        if self._credential is None and "client_id" in given:
            self._use_service_principal(given)
        elif self._credential is None and not ("connection_string" in given or given.get("anon")):
            self._use_default(chain)
        elif not (self.uses_tokens or isinstance(given.get("credential"), _ROTATING)):
            signature = self._credential.signature if self._has_signature else None
            self.identity = json.dumps([self.key, signature])
        if self.uses_tokens and not self.url.startswith("https://"):
            raise ValueError("an access token is sent only over HTTPS")
        self._grants = RenewingToken(self._fetch, "Azure access token")
        if self.key is not None:
            try:
                self._sign()
            except ValueError:
                raise ValueError("the account key is not base64") from None

    @property
    def key(self) -> str | None:
        named = isinstance(self._credential, AzureNamedKeyCredential)
        return self._credential.named_key.key if named else None

    @property
    def uses_tokens(self) -> bool:
        return hasattr(self._credential, "get_token")

    @property
    def _has_signature(self) -> bool:
        return isinstance(self._credential, AzureSasCredential)

    def grant(self, seconds: float) -> Grant:
        if self._has_signature:
            return Grant(self._credential.signature.strip().lstrip("?"))
        return Grant() if self._credential is None else self._grants.get(seconds)

    def replace(self, rejected: Grant, seconds: float) -> Grant | None:
        """Another grant to try, if there can be any."""
        if self._credential is None or self._has_signature:
            return None
        return self._grants.replace(rejected, seconds)

    def _use_service_principal(self, given: Mapping[str, Any]) -> None:
        from azure.identity import ClientSecretCredential

        names = ("tenant_id", "client_id", "client_secret")
        if missing := [name for name in names if name not in given]:
            raise ValueError(f"client_id needs {' and '.join(missing)}")
        self._credential = ClientSecretCredential(*(given[name] for name in names))
        self.identity = json.dumps([given[name] for name in names])

    def _use_default(self, chain: Mapping[str, Any]) -> None:
        from azure.identity import DefaultAzureCredential

        self._credential = DefaultAzureCredential(**chain)
        variables = list(map(os.environ.get, _PRINCIPAL_VARIABLES))
        self.identity = json.dumps(["default", variables, dict(chain)], sort_keys=True, default=str)

    def _fetch(self, rejected: bool) -> tuple[Grant, float]:
        if not self.uses_tokens:
            return self._sign()
        try:
            token = self._credential.get_token(_SCOPE)
            if inspect.isawaitable(token):  # adlfs takes those of azure.identity.aio.
                token = self._event_loop().run_until_complete(token)
        except (ServiceRequestError, ServiceResponseError) as error:
            raise TransientError(f"no Azure access token came: {error}") from None
        except Exception as error:
            advice = "run `az login`, give a credential, or for a public container pass anon=True"
            raise OSError(EACCES, f"No Azure access token: {advice}. {error}") from None
        return Grant(bearer=token.token), token.expires_on

    def _event_loop(self) -> asyncio.AbstractEventLoop:
        """This process's event loop. It is kept, since a credential's connections belong to it."""
        if self._loop is None or self._loop[0] != os.getpid():
            self._loop = os.getpid(), asyncio.new_event_loop()
        return self._loop[1]

    def _sign(self) -> tuple[Grant, float]:
        now = time.time()
        signature = generate_account_sas(
            self.name,
            self.key or "",
            resource_types="sco",  # The service, containers and blobs.
            permission="rwdxlac",  # Read, write, delete, delete a version, list, add and create.
            start=datetime.fromtimestamp(now - CLOCK_SKEW_SECONDS, UTC),
            expiry=datetime.fromtimestamp(now + _SIGNATURE_SECONDS, UTC),
            protocol="https" if self.url.startswith("https") else "https,http",
        )
        return Grant(signature), now + _SIGNATURE_SECONDS - CLOCK_SKEW_SECONDS


_ROTATING = (AzureNamedKeyCredential, AzureSasCredential)


def _with_environment(given: dict[str, Any]) -> dict[str, Any]:
    """Add options from the environment.

    The caller's own take precedence, and one account's secret is never used for another.
    """
    found = {
        name: value
        for name in ("account_name", *_FROM_ENVIRONMENT)
        if (value := os.environ.get(f"AZURE_STORAGE_{name.upper()}", "").strip())
    }
    if "anon" not in given and not any(name in given for name in _SECRETS):
        given["anon"] = os.environ.get("AZURE_STORAGE_ANON", "").lower() not in (
            "",
            "0",
            "f",
            "false",
        )
    elif given.get("anon") or any(name in given for name in _SECRETS[:-1]):
        found = {name: found[name] for name in found.keys() & {"account_name"}}
    elif "client_id" in given:
        found = {name: found[name] for name in found.keys() - set(_SECRETS)}
    if text := found.get("connection_string"):
        owner = _parse(text).account_name
        if "account_host" in given or given.get("account_name", owner) != owner:
            del found["connection_string"]
    if (owner := found.get("account_name")) and given.get("account_name", owner) != owner:
        found = {name: found[name] for name in found.keys() - {"account_key", "sas_token"}}
    if "connection_string" in given | found:
        found.pop("account_name", None)
    return found | given


def _parse(connection_string: str) -> BlobServiceClient:
    try:
        return BlobServiceClient.from_connection_string(connection_string.strip())
    except (ValueError, KeyError):
        raise ValueError("the connection string is malformed, or names no blob service") from None


def _locate(given: Mapping[str, Any]) -> tuple[str, str, Any]:
    """The account's URL and name, and the credential if one is given."""
    name = given.get("account_name")
    if "sig=" not in given.get("sas_token", "sig="):
        raise ValueError("sas_token has no sig=, so it is not a shared access signature")
    if "connection_string" in given:
        client = _parse(given["connection_string"])
        if name not in (None, client.account_name):
            raise ValueError(f"the connection string is not for the account {name!r}")
        url, _, signature = client.url.partition("?")
        name, credential = client.account_name or "", signature or None
        if client.credential:
            credential = client.credential.account_key
        credential = credential or given.get("credential") or given.get("sas_token")
    else:
        if not (isinstance(name, str) and re.fullmatch("[a-z0-9]{3,24}", name)):
            raise ValueError(
                "Azure needs a connection_string, or an account_name of 3 to 24 lower-case letters "
                "and digits"
            )
        url = f"https://{given.get('account_host', f'{name}.blob.core.windows.net')}"
        credential = given.get("credential") or given.get("account_key") or given.get("sas_token")
    return url.rstrip("/"), name, _as_credential(name, credential)


def _as_credential(name: str, value: Any) -> Any:
    if isinstance(value, Mapping) and "account_key" in value:
        value = value["account_key"]
    if isinstance(value, str):
        is_signature = re.search(r"(^|[?&])sig=", value)
        return (
            AzureSasCredential(value)
            if is_signature
            else AzureNamedKeyCredential(name, value.strip())
        )
    if value is None or isinstance(value, _ROTATING) or hasattr(value, "get_token"):
        return value
    raise ValueError(f"a {type(value).__name__} is not an Azure credential")
