"""Whose credentials botocore will find, told from its configuration without any network.

The order follows botocore's: keys in the environment unless a profile was named, a role, then
the profile's own keys, and last the container's or the machine's role.
"""

import json
import os
import socket
from collections.abc import Mapping
from typing import Any, NamedTuple

from warmfs.filesystems.s3._options import Keys

_PROFILE_SOURCES = ("role_arn", "web_identity_token_file", "sso_", "login_", "credential_")
_PROFILE_DETAILS = ("aws_", "source_profile", "external_id", "role_session_name", "mfa_serial")
_AMBIENT_VARIABLES = (
    "AWS_ROLE_",
    "AWS_WEB_IDENTITY_",
    "AWS_CONTAINER_",
    "AWS_EC2_METADATA_",
    "AWS_CREDENTIAL_",
    "BOTO_CONFIG",
    "HOME",
)


class Principal(NamedTuple):
    name: str
    """Equal only for callers with the same rights.

    It includes secrets, so that knowing a key's id is not enough to read its cached bytes.
    """
    keys: Keys | None = None
    """Set if the credentials are these fixed keys."""


def of_keys(keys: Keys) -> Principal:
    return Principal(json.dumps(["keys", *keys]), keys)


def environment_keys(environment: Mapping[str, str]) -> Keys | None:
    key, secret = environment.get("AWS_ACCESS_KEY_ID"), environment.get("AWS_SECRET_ACCESS_KEY")
    token = environment.get("AWS_SECURITY_TOKEN") or environment.get("AWS_SESSION_TOKEN")
    return Keys(key, secret, token or None) if key and secret else None


def find_principal(
    config: Mapping[str, Any], profile: str, named: bool, environment: Mapping[str, str]
) -> Principal:
    """`config` is a session's `full_config`. `named` says that the caller chose the profile."""
    ambient_keys = environment_keys(environment)
    if ambient_keys and not named:
        fixed = "AWS_CREDENTIAL_EXPIRATION" not in environment
        return of_keys(ambient_keys) if fixed else Principal(of_keys(ambient_keys).name)

    chain: dict[str, dict[str, Any]] = {}
    link: str | None = profile
    while link is not None and link not in chain:
        section = config.get("profiles", {}).get(link, {})
        chain[link] = {
            name: value
            for name, value in section.items()
            if name.startswith(_PROFILE_SOURCES + _PROFILE_DETAILS)
        }
        link = section.get("source_profile")

    first = chain[profile]
    by_web_identity = not named and "AWS_WEB_IDENTITY_TOKEN_FILE" in environment
    if not by_web_identity and not any(name.startswith(_PROFILE_SOURCES) for name in first):
        keys = environment_keys({name.upper(): value for name, value in first.items()})
        if keys:
            return of_keys(keys)

    # Temporary keys differ in every process, so the name describes how they are obtained. That
    # includes the keys that assume a role: without them, naming the role would be enough to read
    # its cached bytes.
    sections = list(chain.values())
    # A helper program may choose its answer by any of AWS's variables.
    by_program = any("credential_process" in section for section in sections)
    from_environment = any("credential_source" in section for section in sections)
    way = {
        "profiles": sections,
        "sso": [config.get("sso_sessions", {}).get(s.get("sso_session")) for s in sections],
        "variables": {
            name: value
            for name, value in environment.items()
            if name.startswith(_AMBIENT_VARIABLES) or (by_program and name.startswith("AWS_"))
        },
        "keys": ambient_keys if from_environment else None,
        "named": named,
        "user": [socket.gethostname(), os.geteuid()],
    }
    return Principal(json.dumps(way, sort_keys=True))
