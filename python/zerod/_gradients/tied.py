"""Takes the gradients of a large tied weight use by use.

Left alone, autograd keeps the output layer's gradient until backward reaches the embedding, and
then adds the two into a third tensor. That is three copies of what is often the largest tensor in
the model, and the peak of a stage-2 trainer's memory. The daemons can do the adding instead.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.autograd.graph import Node, get_gradient_edge

from zerod._model.tensors import JobTensor

MIN_ELEMENTS = 1 << 22

Take = Callable[[int, torch.Tensor], None]


@contextmanager
def taking_each_use(loss: torch.Tensor, tied: list[JobTensor], take: Take) -> Iterator[None]:
    """Makes backward from `loss` pass each use's gradient to `take`, with the tensor's id."""
    accumulators = {
        get_gradient_edge(tensor.parameter).node: tensor
        for tensor in tied
        if tensor.parameter is not None and _is_ours_alone(tensor.parameter)
    }
    with ExitStack() as hooks:
        for tensor, uses in _find_uses(loss, accumulators).items():
            # Each use is a push of its own, so a weight that a loop applies is left to autograd.
            if 1 < len(uses) <= len(tensor.names):
                for node, position in uses:
                    hook = partial(_divert, partial(take, tensor.id), position)
                    hooks.enter_context(node.register_hook(hook))
        yield


def _is_ours_alone(parameter: torch.Tensor) -> bool:
    """Returns false if the script has a hook on it, which must see the whole gradient."""
    hooks: Any = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return parameter.requires_grad and len(hooks[0]) == len(hooks[1]) == 1


def _find_uses(
    loss: torch.Tensor, accumulators: dict[Node, JobTensor]
) -> dict[JobTensor, list[tuple[Node, int]]]:
    uses = defaultdict(list)
    pending: list[Node] = [loss.grad_fn] if accumulators and loss.grad_fn is not None else []
    seen = set(pending)
    while pending:
        node = pending.pop()
        for position, (source, _) in enumerate(node.next_functions):
            if source in accumulators:
                uses[accumulators[source]].append((node, position))
            elif source is not None and source not in seen:
                seen.add(source)
                pending.append(source)
    return uses


def _divert(
    take: Callable[[torch.Tensor], None],
    position: int,
    gradients: tuple[torch.Tensor | None, ...],
    _: object,
) -> tuple[torch.Tensor | None, ...]:
    if (gradient := gradients[position]) is not None:
        take(gradient)
    return (*gradients[:position], None, *gradients[position + 1 :])
