"""Reads a configuration file into nested dicts. It knows no key."""

import base64
import codecs
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import hjson

from zerod.errors import ConfigError

_MAX_FILE_BYTES = 1 << 20


class _Object(dict[str, Any]):
    """An Hjson object that remembers the keys it was given more than once."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__()
        self.repeated: list[str] = []
        for name, value in pairs:
            if name in self:
                self.repeated.append(name)
            self[name] = value


def read(source: object) -> Mapping[str, Any]:
    """`source` is a mapping, the name of an Hjson file, or Hjson in base64."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"config must be a dict or the path of a JSON file, not {source!r}")
    path = os.fspath(source)
    if (text := _decode(path)) is None:
        text = _read_text(path)
    else:
        path = "the base64 configuration"
    try:
        document = hjson.loads(text, object_pairs_hook=_Object)
    except hjson.HjsonDecodeError as error:
        raise ConfigError(
            f"{path}, line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    except (ValueError, IndexError, OverflowError, RecursionError):
        # hjson lets these escape for an unclosed comment, an enormous number and deep nesting.
        raise ConfigError(f"{path} is not valid JSON or Hjson") from None
    if document == {} and "{" not in text:
        raise ConfigError(f"{path} is empty")
    if not isinstance(document, _Object):
        raise ConfigError(f"{path} must hold one JSON object, {{...}}")
    if repeated := list(_repeated_keys(document, "")):
        raise ConfigError(f"{path} sets {', '.join(repeated)} more than once")
    return document


def _decode(name: str) -> str | None:
    with suppress(ValueError):
        text = base64.b64decode(name, altchars="-_", validate=True).decode()
        if text.lstrip().startswith("{") and not os.path.exists(name):
            return text
    return None


def _read_text(path: str) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise ConfigError(f"cannot read the configuration file {path!r}: {reason}") from None
    if len(data) > _MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over 1 MiB, too large for a configuration file")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    if "\0" in text:
        raise ConfigError(f"{path} is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _repeated_keys(section: _Object, prefix: str) -> Iterator[str]:
    yield from (prefix + name for name in section.repeated)
    for name, value in section.items():
        if isinstance(value, _Object):
            yield from _repeated_keys(value, f"{prefix}{name}.")
