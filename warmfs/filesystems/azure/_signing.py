"""URLs that let their holder read one blob."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Any

from azure.storage.blob import UserDelegationKey, generate_blob_sas

from warmfs.errors import UnsupportedError
from warmfs.filesystems.azure._account import CLOCK_SKEW_SECONDS, Grant
from warmfs.filesystems.azure._blobs import SETTINGS
from warmfs.filesystems.azure._client import Client

_KEY_FIELDS = {
    "signed_oid": "SignedOid",
    "signed_tid": "SignedTid",
    "signed_start": "SignedStart",
    "signed_expiry": "SignedExpiry",
    "signed_service": "SignedService",
    "signed_version": "SignedVersion",
    "value": "Value",
}


def signed_url(client: Client, path: str, seconds: int, options: Mapping[str, Any]) -> str:
    """`options` are headers for the reply to have, and "generation" for a kept version."""
    account, now = client.account, datetime.now(UTC)
    if unknown := options.keys() - {*SETTINGS, "generation"}:
        raise ValueError(f"a signed URL on Azure has no option {min(unknown)!r}")
    if not (account.key or account.uses_tokens):
        raise UnsupportedError("signing a URL needs an account key, or an identity")
    start, expiry = now - timedelta(seconds=CLOCK_SKEW_SECONDS), now + timedelta(seconds=seconds)
    container, _, name = path.partition("/")
    revision = options.get("generation")
    signature = generate_blob_sas(
        account.name,
        container,
        name,
        account_key=account.key,
        user_delegation_key=None if account.key else _delegation_key(client, path, start, expiry),
        permission="r",
        start=start,
        expiry=expiry,
        version_id=revision,
        **{name: options[name] for name in SETTINGS if name in options},
    )
    return client.url(path, {"versionid": revision}, Grant(signature))


def _delegation_key(client: Client, path: str, *times: datetime) -> UserDelegationKey:
    start, expiry = (f"{time:%Y-%m-%dT%H:%M:%SZ}" for time in times)
    body = f"<KeyInfo><Start>{start}</Start><Expiry>{expiry}</Expiry></KeyInfo>".encode()
    query = {"restype": "service", "comp": "userdelegationkey"}
    reply = client.send("POST", "", query, {"content-type": "application/xml"}, body)
    found = client.document(reply, path, "UserDelegationKey")
    key = UserDelegationKey()  # type: ignore[no-untyped-call]
    for attribute, tag in _KEY_FIELDS.items():
        setattr(key, attribute, found.findtext(tag))
    return key
