"""A DeepSpeed configuration whose "auto" values are being filled in."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import nn

from zerod._config import Component, load_config
from zerod._config.checking import Settings
from zerod._config.reading import read
from zerod.errors import ConfigError

NODE_LOCAL = "checkpoint.use_node_local_storage"


class Document:
    def __init__(self, source: object) -> None:
        self._values: dict[str, Any] = copy.deepcopy(dict(read(source)))
        settings = Settings(self._values, leaves_auto=True)
        self.stage: int = settings["zero_optimization.stage"]
        self.tensor_parallel: int = settings["tensor_parallel.autotp_size"] or 1
        self.step_timeout_s: float = settings["zerod.step_timeout_s"]
        if "bfloat16" in self._values:
            self._values["bf16"] = self._values.pop("bfloat16")

    def get(self, path: str) -> Any:
        value: Any = self._values
        for name in path.split("."):
            value = value.get(name) if isinstance(value, Mapping) else None
        return value

    def put(self, path: str, value: Any) -> None:
        *sections, name = path.split(".")
        section = self._values
        for each in sections:
            section[each] = dict(section.get(each) or {})
            section = section[each]
        section[name] = value

    def fill(self, values: Mapping[str, Any]) -> None:
        """Sets each of these keys whose value is "auto"."""
        for path, value in values.items():
            if self.get(path) == "auto":
                self.put(path, value)

    def match(self, values: Mapping[str, tuple[str, Any]], adds: bool = False) -> None:
        """Fills in keys from (origin, value) pairs, and refuses a document that has other values.

        A key that is absent stays so, unless `adds` is true.
        """
        conflicts = []
        for path, (origin, value) in values.items():
            given = self.get(path)
            if given == "auto" or (given is None and adds):
                self.put(path, value)
            elif (
                given is not None and (list(given) if isinstance(given, tuple) else given) != value
            ):
                conflicts.append(f"{path} is {given}, but {origin} is {value}")
        if conflicts:
            raise ConfigError(f'{"; ".join(conflicts)}. Make them equal, or write "auto"')

    def match_precision(self, origin: str, precision: str | None) -> None:
        paths = {
            f"{name}.enabled": (origin.format(name), precision == name) for name in ("fp16", "bf16")
        }
        self.match(paths, adds=True)

    def fill_sizes(self, model: nn.Module) -> None:
        """Fills in stage 3's sizes from the model's hidden size, if it has one."""
        config = getattr(model, "config", None)
        sizes = [
            size
            for part in (config, getattr(config, "text_config", None))
            for size in (
                getattr(part, "hidden_size", 0),
                max(getattr(part, "hidden_sizes", None) or [0]),
            )
            if size
        ]
        for hidden in sizes[:1]:
            values = {}
            for prefix in ("stage3_", ""):
                values[f"{prefix}prefetch_bucket_size"] = int(0.9 * hidden**2)
                values[f"{prefix}param_persistence_threshold"] = 10 * hidden
            self.fill({f"zero_optimization.{name}": value for name, value in values.items()})

    def take(self, section: str) -> Component | None:
        """Removes the "optimizer" or the "scheduler", which must be complete."""
        config = load_config({section: self._values.pop(section, None)}, world_size=1, environ={})
        return config.optimizer if section == "optimizer" else config.scheduler

    def for_engine(self) -> dict[str, Any]:
        """Returns the document without the optimizer and scheduler, which Hugging Face holds."""
        return {k: v for k, v in self._values.items() if k not in ("optimizer", "scheduler")}
