"""Reading a job's weights without joining it."""

import os
from collections.abc import Mapping
from types import TracebackType
from typing import Literal, Self

import torch
from torch import nn

from zerod import _native
from zerod._config.credentials import CredentialFiles
from zerod._model import sparse
from zerod._model.tensors import copy_into, export, is_plain
from zerod._model.wrappers import match_names, state_dict_key
from zerod.errors import ConfigError, ZerodError

_Path = str | os.PathLike[str]


class Snapshot:
    """The weights and buffers of exactly one step, `step`, while training goes on.

    Close it soon: daemons keep the old values for it, or hold training up where they have no room.
    """

    def __init__(self, snapshot: _native.Snapshot, masters: bool) -> None:
        self._snapshot: _native.Snapshot | None = snapshot
        self.step = snapshot.step
        # For each of the job's tensors: its names, and a tensor of its shape and dtype.
        self._tensors: list[tuple[list[str], torch.Tensor]] = []
        for name, aliases, kind, dtype, shape in snapshot.tensors:
            if kind is _native.Kind.STATE:  # These come last, so the others keep their ids.
                break
            read_as = "float32" if masters and kind is _native.Kind.TRAINABLE else dtype
            form = torch.empty(shape, dtype=getattr(torch, read_as), device="meta")
            self._tensors.append(([state_dict_key(each) for each in (name, *aliases)], form))

    def state_dict(self) -> dict[str, torch.Tensor]:
        """New tensors, keyed like the model's `state_dict()`."""
        values = [torch.empty_like(form, device="cpu") for _, form in self._tensors]
        self._open().fetch(list(enumerate(map(export, values))))
        pairs = zip(self._tensors, values, strict=True)
        return {name: value for (names, _), value in pairs for name in names}

    def load_into(self, model: nn.Module, strict: bool = True) -> None:
        """Copies into the model's own tensors, one at a time, whatever their dtype or device.

        The wrappers of torch.compile and activation checkpointing need not be the trainers'.
        A model that does not fit is refused untouched. After any other error it holds a mix.
        """
        snapshot = self._open()
        members = model.state_dict(keep_vars=True)
        tensors = {key: value for key, value in members.items() if isinstance(value, torch.Tensor)}
        state = dict(part for item in tensors.items() for part in sparse.dense_parts(*item))
        in_job = match_names(state, (name for names, _ in self._tensors for name in names))
        state = {in_job.get(key, key): value for key, value in state.items()}
        self._check_fit(state, strict)
        torch.autograd.graph.increment_version(
            [value for value in state.values() if not value.is_inference()]
        )
        batch: list[tuple[int, object]] = []
        for index, (names, form) in enumerate(self._tensors):
            targets = list(
                {id(state[name]): state[name] for name in names if name in state}.values()
            )
            if len(targets) == 1 and _takes_fetch(targets[0], form):
                batch.append((index, export(targets[0])))
            elif targets:
                values = torch.empty_like(form, device="cpu")
                snapshot.fetch([*batch, (index, export(values))])
                batch = []
                for target in targets:
                    with torch.inference_mode(target.is_inference()):
                        copy_into(target, values)
        snapshot.fetch(batch)
        for value in tensors.values():
            if value.is_sparse:
                sparse.review_order(value)

    def close(self) -> None:
        self._snapshot = None

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, _: type[BaseException] | None, __: BaseException | None, ___: TracebackType | None
    ) -> None:
        self.close()

    def _open(self) -> _native.Snapshot:
        if self._snapshot is None:
            raise ZerodError("the snapshot is closed")
        return self._snapshot

    def _check_fit(self, state: Mapping[str, torch.Tensor], strict: bool) -> None:
        forms = {name: form for names, form in self._tensors for name in names}
        problems = [
            f"{name} is {list(forms[name].shape)} in the job, but {list(value.shape)} in the model"
            for name, value in state.items()
            if name in forms and value.shape != forms[name].shape
        ]
        problems += [f"{name} is on the meta device" for name in state if state[name].is_meta]
        if strict or not forms.keys() & state.keys():
            problems += [f"the job lacks {name}" for name in state if name not in forms]
            problems += [f"the model lacks {name}" for name in forms if name not in state]
        if problems:
            more = f"; and {len(problems) - 3} more" if len(problems) > 3 else ""
            raise ConfigError(f"the model does not fit the job: {'; '.join(problems[:3])}{more}")


def _takes_fetch(target: torch.Tensor, form: torch.Tensor) -> bool:
    return target.is_cpu and target.dtype == form.dtype and is_plain(target)


class Reader:
    """Made by `zerod.connect`. It holds nothing between snapshots."""

    def __init__(
        self,
        address: str,
        job: str,
        transport: _native.Transport,
        timeout_s: float,
        credentials: _native.Credentials,
    ) -> None:
        self._where = address, job, transport, timeout_s, credentials

    def snapshot(self, *, masters: bool = False) -> Snapshot:
        """Opens the last decided step. With `masters`, trained tensors are the fp32 masters."""
        return Snapshot(_native.Snapshot(*self._where, masters), masters)


def connect(
    address: str,
    job: str,
    *,
    transport: Literal["auto", "shm", "grpc"] = "auto",
    timeout_s: float = 1800.0,
    token_file: _Path = "",
    tls_ca: _Path = "",
    tls_cert: _Path = "",
    tls_key: _Path = "",
    tls_name: str = "",
    daemon_user: str = "",
) -> Reader:
    """Returns a reader, as for an evaluator. It joins nothing, and needs no configuration.

    `address` names any daemons of the cluster. They are first contacted by `snapshot()`. The
    last six are as in the configuration, and by default from ZEROD_TOKEN_FILE and its like.
    """
    if not isinstance(address, str) or not isinstance(job, str):
        raise ConfigError("zerod.connect takes the daemons' address and the job's name, as strings")
    if not isinstance(timeout_s, int | float) or not timeout_s > 0:
        raise ConfigError(f"timeout_s is {timeout_s!r}: expected a number above 0")
    if transport not in ("auto", "shm", "grpc"):
        raise ConfigError(f'transport is {transport!r}: expected "auto", "shm" or "grpc"')
    paths = [os.fspath(path) for path in (token_file, tls_ca, tls_cert, tls_key)]
    files = CredentialFiles._make([*paths, tls_name, daemon_user])
    credentials = files.filled_from(os.environ).read()
    return Reader(address, job, _native.Transport[transport], timeout_s, credentials)
