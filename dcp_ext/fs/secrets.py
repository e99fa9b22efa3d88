"""Keeps credentials out of messages, logs and metadata."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|connection|auth|cookie|sig", re.I)
_SEPARATORS = re.compile(r"[\s;&=/?#:@]+")
_SHORTEST_FRAGMENT = 6
_MASK = "***"


def _patterns(space: str, quotes: str) -> list[re.Pattern[str]]:
    """Patterns whose second group is a URL's secret. Both kinds of character end a URL."""
    end = space + quotes
    return [
        re.compile(rf"(://[^/:{end}]*:)(?![0-9]+/)([^{space}]*)(?=@)"),  # a password, not a port
        re.compile(rf"(https?://)([^/:@{end}]+)(?=@)"),  # a token in the user's place
        re.compile(rf"(https?://[^?{end}]*\?)([^{end}]+)"),  # a query, where signatures go
        re.compile(rf"(://[^?{end}]*\?)([\w.-]+=[^{end}]*)"),
    ]


_IN_URL = _patterns(r"\0", "")
_IN_TEXT = _patterns(r"\s", "'\"")


def redact_url(url: str) -> str:
    return _masked(url, _IN_URL)


def redact_urls(text: str) -> str:
    return _masked(text, _IN_TEXT)


def scrub(text: str, url: str, options: Mapping[str, Any]) -> str:
    """`text` without the secrets of `url` and of `options`, or those of any other URL."""
    in_url = [match[2] for pattern in _IN_URL for match in pattern.finditer(url)]
    secrets = {*in_url, *_secret_values(options, is_secret=False)}
    secrets |= {*map(unquote, secrets), *(quote(secret, safe="") for secret in secrets)}
    # A client may quote one field of a connection string, or the token of a header.
    fragments = {part for secret in secrets for part in _SEPARATORS.split(secret)}
    secrets |= {part for part in fragments if len(part) >= _SHORTEST_FRAGMENT}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, _MASK)
    for part in fragments - secrets:  # such as the start of a password, taken for a port
        text = text.replace(repr(part), repr(_MASK)) if part else text
    return redact_urls(text)


def _masked(text: str, patterns: list[re.Pattern[str]]) -> str:
    for pattern in patterns:
        text = pattern.sub(rf"\1{_MASK}", text)
    return text


def _secret_values(value: Any, *, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            names_secret = bool(_SECRET_OPTION.search(str(key)))
            yield from _secret_values(inner, is_secret=is_secret or names_secret)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _secret_values(inner, is_secret=is_secret)
    elif is_secret and isinstance(value, str):
        yield value
