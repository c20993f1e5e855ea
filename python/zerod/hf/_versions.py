"""The releases whose private methods this package may override."""

import re
from importlib import metadata

from zerod._base.logs import enable, log

# The oldest and the newest that are tested. Another major version is refused.
TESTED = {"transformers": ((5, 0), (5, 27)), "accelerate": ((1, 12), (1, 16))}


def check() -> None:
    enable()
    for name, (oldest, newest) in TESTED.items():
        span = f"{name} {oldest[0]}.{oldest[1]} to {newest[0]}.{newest[1]}"
        try:
            text = metadata.version(name)
        except metadata.PackageNotFoundError:
            raise ImportError(f"zerod.hf needs {span}: pip install 'zerod[hf]'") from None
        version = tuple(map(int, re.findall(r"\d+", text)[:2]))
        if version < oldest or version[0] > newest[0]:
            raise ImportError(f"zerod.hf needs {span}, not {text}")
        if version > newest:
            log.warning("zerod.hf is tested with %s, and this is %s", span, text)
