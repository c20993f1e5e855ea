"""Checks a document against the table of keys."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from zerod._base.logs import log
from zerod._config.keys import ALIASES, KEYS, NO_AUTO, RECORDERS, Honoured, Key, NoEffect, Refused
from zerod._config.values import same, show
from zerod.errors import ConfigError

_SECTIONS = {path[:i] for path in KEYS for i, letter in enumerate(path) if letter == "."}
_SWITCHED_SECTIONS = ("fp16", "bf16", "tensor_parallel", "torch_autocast", *RECORDERS)


class Settings:
    """A document's values by dotted path, parsed and under their canonical names.

    The constructor raises one ConfigError that lists everything the table refuses. A key that is
    null counts as absent. With `leaves_auto`, Hugging Face may yet fill in any "auto".
    """

    def __init__(self, document: Mapping[str, Any], leaves_auto: bool = False) -> None:
        self.leaves_auto = leaves_auto
        self.given: dict[str, Any] = {}  # Honoured keys only.
        self.sections: set[str] = set()  # The sections that are present and not empty.
        self.left_to_auto: set[str] = set()
        self.no_effect: list[str] = []  # As the document spells them.
        self._spellings: dict[str, str] = {}
        self._problems: dict[str, str] = {}

        self._visit_section(document, "")
        problems = [
            message
            for path, message in self._problems.items()
            # The arguments of an optimizer that cannot run are beside the point.
            if not (path.startswith("optimizer.params.") and "optimizer.type" in self._problems)
        ]
        if len(problems) == 1:
            raise ConfigError(problems[0])
        if problems:
            heading = f"the configuration has {len(problems)} problems:"
            raise ConfigError("\n  ".join([heading, *problems]))

    def __getitem__(self, path: str) -> Any:
        """The value of an honoured key, or its default."""
        return self.given.get(path, _honoured(path).default)

    def override(self, path: str, value: str, origin: str) -> None:
        try:
            self.given[path] = _honoured(path).kind(value)
        except ValueError as error:
            raise ConfigError(f"{origin} is {show(value)}: {error}") from None

    def ignore(self, paths: Iterable[str]) -> None:
        """Reports honoured keys that the values of other keys leave without effect."""
        self.no_effect += [self._spellings[path] for path in paths if path in self.given]

    def _visit_section(self, section: Mapping[str, Any], prefix: str) -> None:
        for name, value in section.items():
            spelling = f"{prefix}{name}"
            path = ALIASES.get(spelling, spelling)
            if not prefix and "." in spelling and _is_only_tuning(path):
                self.no_effect.append(spelling)  # DeepSpeed ignores it too.
            elif "." in str(name) or not (path in KEYS or path in _SECTIONS):
                self._visit_unknown(prefix, str(name), _names_under(prefix))
            elif value is None:
                continue
            elif self._spellings.setdefault(path, spelling) != spelling:
                self._problems[path] = f"{self._spellings[path]} and {spelling} are the same key"
            else:
                try:
                    self._visit(path, value)
                except ValueError as error:
                    self._problems[path] = f"{spelling} is {show(value)}: {error}"

    def _visit(self, path: str, value: Any) -> None:
        if path == "zero_optimization" and isinstance(value, bool):
            value = {"stage": int(value)}
        if path in KEYS:
            self._visit_key(path, KEYS[path], value)
        elif not isinstance(value, Mapping):
            example = '{"enabled": true}' if path in ("fp16", "bf16") else "{...}"
            raise ValueError(f"expected an object, {example}")
        elif value and not (path in _SWITCHED_SECTIONS and value.get("enabled") in (False,)):
            self.sections.add(path)
            self._visit_section(value, path + ".")

    def _visit_key(self, path: str, key: Key, value: Any) -> None:
        if same(value, "auto") and not (isinstance(key, Honoured) and key.default == "auto"):
            return self._visit_auto(path)
        if path == "scheduler.params" and isinstance(value, Mapping):
            for name in value:
                if same(value[name], "auto"):
                    self._visit_auto(f"{path}.{name}")
        match key:
            case Honoured():
                self.given[path] = key.kind(value)
            case Refused():
                if not (_is_disabled(value) or any(_is_off(value, off) for off in key.off)):
                    raise ValueError(f"{key.reason}; {_remedy(key, value)}")
            case NoEffect(members=()):
                key.kind(value)
                self.no_effect.append(self._spellings[path])
            case NoEffect() if value is not False:
                if not isinstance(value, Mapping):
                    raise ValueError("expected an object, {...}")
                if value.get("enabled") not in (False,):
                    for name in value:
                        if name not in key.members:
                            self._visit_unknown(path + ".", str(name), list(key.members))
                    self.no_effect.append(self._spellings[path])

    def _visit_auto(self, path: str) -> None:
        if path.startswith("zerod.") or path.endswith(".type"):
            self._problems[path] = f'{path} is "auto": zerod cannot work this out; write it in'
        elif path.startswith(NO_AUTO) and not self.leaves_auto:
            self._problems[path] = (
                f'{path} is "auto", which only Hugging Face can fill in; write it in'
            )
        else:
            self.left_to_auto.add(path)

    def _visit_unknown(self, prefix: str, name: str, known: list[str]) -> None:
        path = prefix + name
        meant = _closest(name, known, cutoff=0.6 if prefix else 0.8)
        homes = [key for key in (*KEYS, *sorted(_SECTIONS)) if key.split(".")[-1] == name]
        if "." in name and (path in KEYS or path in _SECTIONS):
            hint = "write each part of the path as an object of its own"
        elif path == "max_grad_norm":
            hint = "did you mean gradient_clipping?"
        elif homes and not (meant and _closest(name, known, cutoff=0.8)):
            hint = f"did you mean {' or '.join(homes[:3])}?"
        elif meant:
            hint = f"did you mean {prefix}{meant}?"
        elif prefix:
            hint = f"{prefix[:-1]} takes {', '.join(known)}"
        else:
            hint = "zerod does not read it"
        is_dotted = "." in name and not name.startswith("zerod.")
        if prefix or ((meant or path in KEYS) and not is_dotted):
            self._problems[path] = f"unknown key {path}: {hint}"
        else:
            # Scripts keep settings of their own at the top level.
            log.warning("ignoring the unknown configuration key %s: %s", path, hint)


def _is_only_tuning(path: str) -> bool:
    """TRL writes such keys at the top level, with dots."""
    return path in KEYS and path.endswith(("_bucket_size", "_persistence_threshold"))


def _honoured(path: str) -> Honoured:
    key = KEYS[path]
    assert isinstance(key, Honoured), path
    return key


def _names_under(prefix: str) -> list[str]:
    paths = (path for path in (*KEYS, *ALIASES) if path.startswith(prefix))
    return sorted({path.removeprefix(prefix).split(".")[0] for path in paths})


def _closest(name: str, known: list[str], *, cutoff: float) -> str | None:
    name = name.strip().lower()
    # difflib scores two swapped letters too low in a short name such as "fp16".
    matches = [other for other in known if sorted(other) == sorted(name)]
    matches += difflib.get_close_matches(name, known, n=1, cutoff=cutoff)
    return matches[0] if matches else None


def _is_off(value: object, off: object) -> bool:
    return same(value, off) or (isinstance(off, bool) and same(value, int(off)))


def _is_disabled(value: object) -> bool:
    switches = list(_switches(value))
    return bool(switches) and all(switch in (False, "auto") for switch in switches)


def _switches(value: object) -> Iterator[object]:
    """The outermost "enabled" values of a section. That of "compile" has another name."""
    if isinstance(value, Mapping):
        if "enabled" in value or "deepcompile" in value:
            yield value.get("enabled", value.get("deepcompile"))
        else:
            for member in value.values():
                yield from _switches(member)


def _remedy(key: Refused, value: object) -> str:
    if isinstance(value, Mapping) and "enabled" in value:
        return 'remove it or set "enabled" to false'
    if key.off and not isinstance(value, Mapping):
        return f"remove it or set it to {show(key.off[0])}"
    return "remove it"
