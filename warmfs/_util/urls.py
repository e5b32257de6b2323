"""Keeps what grants access out of the URLs in messages: a password, and the query's values."""

import re

_IN_TEXT = re.compile(r"https?://[^\s'\"]+")


def split_secrets(path: str) -> tuple[str, str, str]:
    """Cut a URL without its scheme into "user:password@", the address, and "?query"."""
    address, mark, query = path.partition("?")
    login = address[: address.partition("/")[0].rfind("@") + 1]
    return login, address[len(login) :], mark + query


def public_url(url: str) -> str:
    """The URL, which may lack its scheme, without a password or the values in its query."""
    address, mark, query = url.partition("?")
    address = re.sub(r"^(\w+://)?[^/]*@", r"\1", address)
    # A parameter without a value, or one like base64 with its padding, may be the secret itself.
    fields = (re.match(r"[\w.-]{1,32}=(?=[^=])", field) for field in query.split("&"))
    return address + mark + "&".join(f"{name[0] if name else ''}..." for name in fields if query)


def public_text(text: str) -> str:
    """`text`, with `public_url` applied to every HTTP URL in it."""

    def replace(found: re.Match[str]) -> str:
        url = found[0].rstrip(":,;)")  # The sentence's own punctuation.
        return public_url(url) + found[0][len(url) :]

    return _IN_TEXT.sub(replace, text)


class SecretPath(str):
    """A path that is a URL with a secret. Errors and logs show paths by `repr`, which omits it.

    So a key must never be made from its `repr`.
    """

    __slots__ = ()

    def __repr__(self) -> str:
        return repr(public_url(self))
