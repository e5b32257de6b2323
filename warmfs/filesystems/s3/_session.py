"""botocore, set up from the user's options: its session, its clients and whose keys they use."""

import inspect
import os
import re
import threading
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore import UNSIGNED, exceptions
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.loaders import create_loader
from botocore.utils import parse_timestamp

from warmfs._util.fork import reset_after_fork
from warmfs.filesystems.s3 import _identity, _wire
from warmfs.filesystems.s3._credentials import KeySource
from warmfs.filesystems.s3._identity import Principal
from warmfs.filesystems.s3._options import Keys, Options, Params
from warmfs.filesystems.s3._signers import use_interruptible_signers
from warmfs.plugins._http import Transport
from warmfs.plugins._shield import shielded

# Every region's own endpoint, but not a private link's, which may have a policy of its own.
_AWS_HOST = re.compile(r"s3[a-z0-9.-]*\.amazonaws\.com(\.cn)?")
# Each request is signed with the keys of that moment. A client that was given none would search
# for them as it is built, over the network.
_PLACEHOLDER_KEYS = {"aws_access_key_id": "unused", "aws_secret_access_key": "unused"}

# Reading botocore's models is most of the cost of a client, so sessions share them.
_loader = lru_cache(maxsize=4)(create_loader)


class Session:
    """Building one touches no network, and raises `ValueError` for bad options.

    `attach` registers the handlers that sign and send a client's requests, on its event emitter.
    """

    def __init__(self, options: Options, attach: Callable[[Any], None]) -> None:
        self._options, self._attach = options, attach
        self._presigners: dict[str, Any] = {}  # By region.
        self._kwargs = dict(options.client_kwargs)
        try:
            self._session = _open_session(options)
            self._config = self._configure()
            self._anonymous = options.anon or self.setting("signature_version") is UNSIGNED
            self.principal = self._find_principal()
            self.client = self._create()
        except (exceptions.BotoCoreError, TypeError) as error:
            raise ValueError(f"bad S3 options: {error}") from None
        self.keys = None if self._anonymous else self._open_key_source()
        self.url = _without_password(self.client.meta.endpoint_url)
        self.region: str = self.client.meta.region_name
        self.is_aws = bool(_AWS_HOST.fullmatch(_wire.host_of(self.url)))
        self.endpoint = self._name_endpoint()
        self._after_fork()
        reset_after_fork(self)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()  # Held to create a client, and never on the main thread.
        self._official: Any = None  # A forked child must not use its parent's connections.

    def presigner(self, region: str) -> Any:
        """A client that signs URLs for a bucket in `region`."""
        return self._presigners.get(region) or shielded(lambda: self._create_presigner(region))

    def official(self) -> Any:
        """A client with boto3's own connections, retries and errors."""
        return self._official or shielded(self._create_official)

    def setting(self, name: str) -> Any:
        return self._options.config_kwargs.get(name) or self._session.get_config_variable(name)

    def _configure(self) -> Config:
        given = self._options.config_kwargs
        ours: Params = {
            # One attempt, so that warmfs's own retries and their deadline are the only ones.
            "retries": {"mode": "standard", "total_max_attempts": 1},
            # Checksums are ours to send and to check. A body that has one needs no SHA-256.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            "s3": {"payload_signing_enabled": False, **(given.get("s3") or {})},
        }
        return Config(**{**given, **ours})

    def _find_principal(self) -> Principal:
        options, session = self._options, self._session
        if self._anonymous:
            return Principal("anonymous")
        if options.keys:
            return _identity.of_keys(options.keys)
        if options.session is not None:
            found = getattr(session, "_credentials", None)
            if type(found) is Credentials:
                return _identity.of_keys(Keys(found.access_key, found.secret_key, found.token))
            # Its providers could return any keys, so it shares no cached bytes.
            return Principal(os.urandom(16).hex())
        profile = session.get_config_variable("profile") or "default"
        named = options.profile is not None
        return _identity.find_principal(session.full_config, profile, named, os.environ)

    def _open_key_source(self) -> KeySource:
        options = self._options
        # Keys that appear in the environment before the first call would not be the principal's.
        ignores_environment = not _identity.environment_keys(os.environ)

        def restrict(session: Any) -> Any:
            if ignores_environment:
                session.get_component("credential_provider").remove("env")
            return session

        if self.principal.keys:
            fixed = Credentials(*self.principal.keys)
            return KeySource(lambda: fixed, None, fixed)
        if options.session is not None:
            return KeySource(self._session.get_credentials, None)
        return KeySource(
            restrict(self._session).get_credentials,
            lambda: restrict(_open_session(options)).get_credentials(),
        )

    def _create(self, region: str | None = None, **config: Any) -> Any:
        kwargs = {**self._kwargs, **_PLACEHOLDER_KEYS}
        if region:
            kwargs["region_name"] = region
        if self._anonymous:
            config["signature_version"] = UNSIGNED
        merged = self._config.merge(Config(**config))
        client = self._session.create_client("s3", config=merged, **kwargs)
        for operation in ("DeleteObjects", "PutObjectTagging"):
            client.meta.events.register(f"before-sign.s3.{operation}", _add_content_md5)
        use_interruptible_signers(client.meta.events)
        self._attach(client.meta.events)
        return client

    def _create_presigner(self, region: str) -> Any:
        """Create a client that presigns with Signature Version 4, for the region's own host.

        By default botocore uses the retired version 2 and the global host, which does not serve the
        regions that were opened after 2019.
        """
        s3 = dict(self.client.meta.config.s3 or {})
        is_chosen = "endpoint_url" in self._kwargs or s3.get("addressing_style") == "path"
        if not is_chosen:
            s3["addressing_style"] = "virtual"
        with self._lock:
            if region not in self._presigners:
                self._presigners[region] = self._create(region, signature_version="s3v4", s3=s3)
            return self._presigners[region]

    def _create_official(self) -> Any:
        import boto3

        with self._lock:
            if self._official is not None:
                return self._official
            # boto3 changes the botocore session that it wraps, so it gets one of its own.
            session: Any = self._options.session or boto3.Session(
                botocore_session=_open_session(self._options)
            )
            create = getattr(session, "client", None) or session.create_client
            config = dict(self._options.config_kwargs)
            if self._anonymous:
                config["signature_version"] = UNSIGNED
            kwargs = {**self._kwargs, **_PLACEHOLDER_KEYS, "region_name": self.region}
            client = create("s3", config=Config(**config), **kwargs)
            use_interruptible_signers(client.meta.events)
            if self.keys:
                client.meta.events.register("before-sign.s3", self.keys.sign_with_current)
            self._official = client
            return client

    def _name_endpoint(self) -> str:
        meta = self.client.meta
        if self.is_aws:
            return f"s3:{meta.partition}"
        self._kwargs["endpoint_url"] = meta.endpoint_url  # The environment may change.
        return _without_password(meta.endpoint_url)

    def open_transport(self) -> Transport:
        verify = self._kwargs.get("verify")
        if verify is None:
            verify = self.setting("ca_bundle") or True
        certificate = self._options.config_kwargs.get("client_cert")
        return Transport(
            verify if isinstance(verify, bool) else os.fspath(verify),
            self._options.config_kwargs.get("proxies"),
            (certificate, None) if isinstance(certificate, str) else certificate,
            all_proxy=False,
        )


def _without_password(url: str) -> str:
    parts = urlsplit(url)
    return f"{parts.scheme}://{_wire.host_of(url)}{parts.path.rstrip('/')}"


def _open_session(options: Options) -> Any:
    if options.session is not None:
        session = getattr(options.session, "_session", options.session)  # boto3 wraps botocore's.
        if not isinstance(session, botocore.session.Session) or inspect.iscoroutinefunction(
            session.get_credentials
        ):
            raise ValueError("S3's session must be boto3's or botocore's, not an asynchronous one")
        return session
    session = botocore.session.Session(profile=options.profile)
    session.register_component("data_loader", _loader(session.get_config_variable("data_path")))
    session.get_component("response_parser_factory").set_parser_defaults(
        timestamp_parser=_parse_timestamp
    )
    return session


def _parse_timestamp(text: Any) -> datetime:
    """botocore's own parser takes most of the time of a listing."""
    try:
        if text.endswith("Z"):
            return datetime.fromisoformat(text)
    except (AttributeError, ValueError):
        pass
    return parse_timestamp(text)


def _add_content_md5(request: Any, **_: Any) -> None:
    """Stores older than S3's CRCs insist on this."""
    if "Content-MD5" not in request.headers:
        request.headers["Content-MD5"] = _wire.content_md5([request.body])
