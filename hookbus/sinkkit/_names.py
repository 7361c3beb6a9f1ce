"""Fits names and values to a tracker's rules without ever merging two of them."""

import hashlib
import itertools
import re
from collections.abc import Mapping
from typing import Any

_MARKER = re.compile(r"__[0-9a-f]{10}\Z")


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()[:10]


def sanitize_name(name: str, *, forbidden: str, limit: int) -> str:
    """The name itself if it is allowed, or else a readable stand-in that ends in its digest.

    `forbidden` is a regular expression, and `limit` counts UTF-8 bytes. A name that already
    looks like a stand-in gets one too, so it cannot be mistaken for another name's.
    """
    cleaned = re.sub(forbidden, "_", name).lstrip("_./") or "unnamed"
    if 0 < len(name.encode()) <= limit and not (re.search(forbidden, name) or _MARKER.search(name)):
        return name
    return f"{cleaned.encode()[: limit - 12].decode(errors='ignore')}__{digest(name)}"


def path_name(name: str) -> str:
    """A relative path of at most 120 bytes that cannot leave its folder. Slashes nest."""
    return sanitize_name(
        name, forbidden=r"[^\w\-. /]|^/|/\Z|/(?=/)|(?<![^/])\.|\.(?=\.)", limit=120
    )


def shorten(text: str, limit: int) -> str:
    """Cut text to `limit` characters, in a way that shows the cut."""
    if len(text) <= limit:
        return text
    note = f"... [{len(text)} characters, {digest(text)}]"
    return text[: limit - len(note)] + note


def new_params(known: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, Any]:
    """The items of `new` that are news. A changed value of `key` becomes `key.v2`, and so on."""
    fresh: dict[str, Any] = {}
    for key, value in new.items():
        latest = None
        for version in itertools.count(1):
            name = key if version == 1 else f"{key}.v{version}"
            if name not in known and name not in fresh and (version == 1 or name not in new):
                break
            latest = name
        if (
            latest is None or latest not in known or repr(known[latest]) != repr(value)
        ):  # 1 and True differ.
            fresh[name] = value
    return fresh
