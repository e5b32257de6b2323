"""Takes secrets out of text that came from a store or a library, so that it can be published."""

import re
from collections.abc import Iterator, Mapping
from urllib.parse import quote, unquote

from warmfs._util.urls import public_text, public_url

_MASK = "***"
_WORDS = "key|secret|token|passw|credential|signature|authorization|connection_string|sas|sig"
_SECRET_NAME = re.compile(f"{_WORDS}|username", re.IGNORECASE)
_NOT_SECRET = ("", "anon", "google_default", "cloud", "cache")  # GCS's names for kinds of login.
# A shorter value in the environment is a switch, such as TOKENIZERS_PARALLELISM=false.
_SHORTEST_VARIABLE = 6
# A shorter secret is masked only as a whole word, since it may be part of ordinary ones.
_SHORTEST_INSIDE_WORDS = 8

_LOGIN = re.compile(r"(?<=://)([^\s/:@]*):(\S+)@")
# In each of these, group 1 introduces a secret and group 2 is the secret.
_NAME = rf"(?:{_WORDS})[\w-]*"
_ASSIGNED = re.compile(rf"({_NAME}=)([^\s&;,'\"<]+)", re.IGNORECASE)
_INTRODUCED = (
    _ASSIGNED,
    re.compile(rf"({_NAME}['\"]\s*:\s*['\"])([^'\"]+)", re.IGNORECASE),  # JSON
    re.compile(rf"(<\w*{_NAME}>)([^<]+)", re.IGNORECASE),  # XML
    re.compile(r"(\b(?:Bearer|Basic|SharedKey)\s+|-(?:token|key)\s*:\s*)([^\s,;'\"<]+)"),
)
# What looks random: a long run that has a digit, or is all capitals, or is longer than any word.
_RUN = re.compile(r"[\w+=~%-]{16,}", re.ASCII)
_RANDOM = re.compile(r"(?=.*\d).*|[A-Z]+|.{32,}")
# Base64 and signed tokens also hold "/" and ".", which may cut them into short runs.
_TOKEN = re.compile(r"(?<![\w+/.-])(?=[\w+/.-]*[a-z][A-Z])[\w+/.-]{40,}=*", re.ASCII)


class Redactor:
    """Masks the secrets that it has been told of, and whatever else looks like one.

    The second is needed since a store may quote a token that warmfs has fetched by itself.
    """

    def __init__(self) -> None:
        self._secrets: set[str] = set()

    def learn(self, value: object, is_secret: bool = False) -> None:
        """Note the secrets in a URL, a header or nested storage options."""
        if isinstance(value, Mapping):
            for name, inner in value.items():
                self.learn(inner, is_secret or bool(_SECRET_NAME.search(str(name))))
        elif isinstance(value, list | tuple):
            for inner in value:
                self.learn(inner, is_secret)
        elif isinstance(value, str):
            for secret in (*_embedded_secrets(value), value if is_secret else ""):
                if secret not in _NOT_SECRET:
                    encoded = quote(secret, safe="", errors="replace")
                    self._secrets |= {secret, encoded, unquote(secret)}

    def learn_environment(self, environment: Mapping[str, str]) -> None:
        self.learn({n: v for n, v in environment.items() if len(v) >= _SHORTEST_VARIABLE})

    def redact(self, text: str) -> str:
        for secret in sorted(self._secrets, key=len, reverse=True):
            edge = "" if len(secret) >= _SHORTEST_INSIDE_WORDS else r"\w"
            pattern = re.escape(secret)
            text = re.sub(f"(?<!{edge}){pattern}(?!{edge})" if edge else pattern, _MASK, text)
        text = _LOGIN.sub("", public_text(text))
        for introduced in _INTRODUCED:
            text = introduced.sub(rf"\1{_MASK}", text)
        text = _TOKEN.sub(_MASK, text)
        return _RUN.sub(lambda run: _MASK if _RANDOM.fullmatch(run[0]) else run[0], text)


def _embedded_secrets(text: str) -> Iterator[str]:
    """A URL's user and password, and the secret fields of a query or a connection string."""
    for login in _LOGIN.finditer(text):
        yield from login.groups()
        yield from login[2].split("/")  # An error may quote what it took for the bucket's name.
    for _, value in _ASSIGNED.findall(text):
        yield value
        yield value.partition("/")[0]  # AWS's `Credential=` is the key's id, and then its scope.


def without_secrets(url: str) -> str:
    """A URL of any scheme, without its password and the values in its query."""
    return public_url(_LOGIN.sub("", url)) if "://" in url else url
