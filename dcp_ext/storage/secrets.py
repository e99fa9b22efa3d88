"""Keeps credentials out of messages, logs and metadata."""

import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

_USER_INFO = re.compile(r"(?<=://)([^/:@\s]*):([^/\s]*)@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?([^\s'\"]*)")
_SECRET_OPTION = re.compile(r"key|secret|token|pass|credential|connection|auth|cookie", re.I)
_MASK = "***"


def redact_urls(text: str) -> str:
    """Masks passwords, and the queries of HTTP URLs, where signatures go."""
    return _QUERY.sub(rf"\1?{_MASK}", _USER_INFO.sub(rf"\1:{_MASK}@", text))


def scrub(text: str, url: str, options: Mapping[str, Any]) -> str:
    """`text` without the secrets of `url` and of `options`."""
    in_url = [match[2] for pattern in (_USER_INFO, _QUERY) for match in pattern.finditer(url)]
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
