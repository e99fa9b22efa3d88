"""Keeps credentials out of messages, logs and metadata."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_URL_SECRETS = (
    re.compile(r"(://[^/:@\s]*:)(?![0-9]+/)(\S*)(?=@)"),  # a password, but not a port
    re.compile(r"(https?://)([^/:@\s]+)(?=@)"),  # a token in the user's place
    re.compile(r"(://[^?\s]*\?)([\w.-]+=[^\s'\"]*)"),  # a query, where signatures go
)
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|connection|auth|cookie", re.I)
_MASK = "***"


def redact_urls(text: str) -> str:
    for pattern in _URL_SECRETS:
        text = pattern.sub(rf"\1{_MASK}", text)
    return text


def scrub(text: str, url: str, options: Mapping[str, Any]) -> str:
    """`text` without the secrets of `url` and of `options`."""
    in_url = [match[2] for pattern in _URL_SECRETS for match in pattern.finditer(url)]
    secrets = {*in_url, *map(unquote, in_url), *_secret_values(options, is_secret=False)}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, _MASK)
    return redact_urls(text)


def _secret_values(value: Any, *, is_secret: bool) -> Iterator[str]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            names_secret = bool(_SECRET_OPTION.search(str(key)))
            yield from _secret_values(inner, is_secret=is_secret or names_secret)
    elif is_secret and isinstance(value, str):
        yield value
