"""Where the values of each step go: TensorBoard, CSV files, Weights & Biases, and Comet."""

import csv
import os
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from zerod.errors import ConfigError


class Event(NamedTuple):
    name: str
    value: float
    samples: int


class Recorder(Protocol):
    def write(self, events: Sequence[Event]) -> None: ...

    def close(self) -> None: ...


def open_recorder(section: str, settings: Mapping[str, Any]) -> Recorder:
    try:
        return _RECORDERS[section](settings)
    except ImportError:
        package = "comet_ml" if section == "comet" else section
        raise ConfigError(f"{section}.enabled is true: pip install {package}") from None
    except OSError as error:
        raise ConfigError(
            f"{section} cannot write to {error.filename or 'its files'}: {error.strerror}"
        ) from None


class _TensorBoard:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._writer = import_module("torch.utils.tensorboard").SummaryWriter(_directory(settings))

    def write(self, events: Sequence[Event]) -> None:
        for event in events:
            self._writer.add_scalar(*event)
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()


class _Csv:
    """Each name has a file, to which a resumed run adds."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._directory = _directory(settings)
        os.makedirs(self._directory, exist_ok=True)

    def write(self, events: Sequence[Event]) -> None:
        for name, value, samples in events:
            path = os.path.join(self._directory, f"{name.replace('/', '_')}.csv")
            with open(path, "a", newline="") as file:
                heading = [] if file.tell() else [("step", name.rpartition("/")[2])]
                csv.writer(file).writerows([*heading, (samples, value)])

    def close(self) -> None:
        """No file stays open."""


class _WandB:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._wandb = import_module("wandb")
        self._wandb.init(
            project=settings["project"], group=settings["group"], entity=settings["team"]
        )

    def write(self, events: Sequence[Event]) -> None:
        for name, value, samples in events:
            self._wandb.log({name: value}, step=samples)

    def close(self) -> None:
        """The script may log to the same run, which ends with the process."""


class _Comet:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        options = dict(settings)
        self._interval, name = options.pop("samples_log_interval"), options.pop("experiment_name")
        self._experiment = import_module("comet_ml").start(**options)
        if name is not None:
            self._experiment.set_name(name)
        self._due: dict[str, int] = {}  # By name, the samples from which it is logged again.

    def write(self, events: Sequence[Event]) -> None:
        for name, value, samples in events:
            if samples >= self._due.get(name, 0):
                self._due[name] = samples + self._interval
                self._experiment.log_metric(name, value, step=samples)

    def close(self) -> None:
        """The script may log to the same experiment, which ends with the process."""


def _directory(settings: Mapping[str, Any]) -> str:
    path: str = os.path.join(settings["output_path"], settings["job_name"])
    return os.path.abspath(os.path.expanduser(path))


_RECORDERS: dict[str, Callable[[Mapping[str, Any]], Recorder]] = {
    "tensorboard": _TensorBoard,
    "csv_monitor": _Csv,
    "wandb": _WandB,
    "comet": _Comet,
}
