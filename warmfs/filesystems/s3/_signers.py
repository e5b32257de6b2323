"""Keeps awscrt's signer off the main thread, where it would swallow a Ctrl-C.

If awscrt is installed, botocore signs with it, and waits for its callback to deliver the signature.
An exception that a signal handler raises in that callback is dropped, and the wait never ends.

So warmfs's clients choose botocore's pure-Python signers. These are added to botocore's table under
new names, which leaves the program's other clients as they were.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

from botocore import auth

from warmfs.plugins._shield import shielded

_PREFIX = "warmfs-"


def _off_the_main_thread(signer: Any) -> type:
    def add_auth(self: Any, request: Any) -> None:
        shielded(partial(signer.add_auth, self, request))

    return type(signer.__name__, (signer,), {"add_auth": add_auth})


_SIGNERS: Mapping[str, Any] = {
    "v4": auth.SigV4Auth,
    "v4-query": auth.SigV4QueryAuth,
    "s3v4": auth.S3SigV4Auth,
    "s3v4-query": auth.S3SigV4QueryAuth,
    "s3v4-presign-post": auth.S3SigV4PostAuth,
    # Multi-region access points need Signature Version 4a, which only awscrt implements.
    **{
        name: _off_the_main_thread(signer)
        for name, signer in auth.AUTH_TYPE_MAPS.items()
        if name.startswith(("v4a", "s3v4a"))
    },
}
auth.AUTH_TYPE_MAPS.update({_PREFIX + name: signer for name, signer in _SIGNERS.items()})


def use_interruptible_signers(events: Any) -> None:
    """Make the client that owns this event emitter sign with the signers above."""

    def choose(event_name: str, **request: Any) -> Any:
        # The handlers for all services would run after this one, so ask what they would choose.
        _, answer = events.emit_until_response("choose-signer", **request)
        chosen = answer or request["signature_version"]
        return _PREFIX + chosen if chosen in _SIGNERS else chosen

    events.register_last("choose-signer.s3", choose)
