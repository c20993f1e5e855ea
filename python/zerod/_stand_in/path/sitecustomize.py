"""Has zerod stand in for DeepSpeed in this process. Python runs it at start-up.

It imports zerod only when the program imports `deepspeed`, or a module that zerod must adapt.
"""

import os
import sys
from collections.abc import Iterator, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from types import CodeType, ModuleType
from typing import Any

# The release whose interface zerod follows.
_VERSION = "0.20.4+zerod"
# The frameworks' modules that zerod adapts, and the modules of zerod._compat that do it.
_ADAPTERS = {
    "lightning.fabric.utilities.optimizer": "lightning",
    "lightning_fabric.utilities.optimizer": "lightning",
    "transformers.modeling_utils": "transformers",
    "transformers.trainer": "transformers",
}


class _Finder:
    """It comes before Python's own finders, and so hides a DeepSpeed that is installed."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name.partition(".")[0] == "deepspeed":
            if name != "deepspeed":
                # A probe for a feature wants None, and an import wants to know the alternative.
                is_probe = sys._getframe(2).f_code is find_spec.__code__  # noqa: SLF001
                if is_probe and not _modules().has(name):
                    return None
                _modules().check(name)
            is_package = not name.endswith(".__main__")
            return ModuleSpec(name, self, origin="zerod", is_package=is_package)  # type: ignore[arg-type]
        if name not in _ADAPTERS or find_spec("zerod") is None:
            return None
        if (spec := PathFinder.find_spec(name, path)) is not None:
            _adapt_after_loading(spec.loader)
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        _modules().fill(module, _VERSION)

    def get_code(self, name: str) -> CodeType:
        return compile(f"from {name.removesuffix('.__main__')} import main; main()", name, "exec")

    def find_distributions(self, context: Any = None) -> Iterator[Any]:
        from importlib.metadata import PathDistribution
        from pathlib import Path

        class StandIn(PathDistribution):
            def read_text(self, filename: str | os.PathLike[str]) -> str | None:
                metadata = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {_VERSION}\n"
                return {"METADATA": metadata, "top_level.txt": "deepspeed\n"}.get(str(filename))

        if (getattr(context, "name", None) or "deepspeed").lower() == "deepspeed":
            yield StandIn(Path(__file__).with_name(f"deepspeed-{_VERSION}.dist-info"))


def _modules() -> Any:
    if find_spec("zerod") is None:
        raise ImportError(f"zerod is to stand in for DeepSpeed, but {sys.executable} lacks zerod")
    return import_module("zerod._stand_in.modules")


def _adapt_after_loading(loader: Any) -> None:
    load = loader.exec_module

    def load_and_adapt(module: ModuleType) -> None:
        load(module)
        import_module(f"zerod._compat.{_ADAPTERS[module.__name__]}").adapt(module)

    loader.exec_module = load_and_adapt


def _run_hidden_sitecustomize() -> None:
    """This file hides any that the system or the user has, later on the path."""
    here = os.path.dirname(__file__)
    later = [each for each in sys.path[sys.path.index(here) :] if each != here]
    if (spec := PathFinder.find_spec("sitecustomize", later)) is not None and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


sys.meta_path.insert(0, _Finder())
_run_hidden_sitecustomize()
