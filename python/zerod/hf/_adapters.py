"""What Trainer saves and loads of a model that has PEFT adapters.

The engine's checkpoint leaves out such a model's frozen tensors. Those that do not come from the
base model's files, such as a frozen adapter or resized embeddings, are in the adapters' files.
"""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME

from zerod._checkpoint.storage import Storage
from zerod._model.lazy import backing_of, copy_of
from zerod._model.tensors import embedding_ids


def has_adapters(model: Any) -> bool:
    return bool(getattr(model, "peft_config", None))


def state_without_frozen_base(model: Any) -> dict[str, Any]:
    """Returns all that PEFT may save, so that stage 3 does not fetch the rest."""
    embeddings = embedding_ids(model)
    state = {}
    for name, value in model.state_dict(keep_vars=True).items():
        is_adapter = any(adapter in name for adapter in model.peft_config)
        if backing_of(value) is None:
            state[name] = value.detach() if isinstance(value, torch.Tensor) else value
        elif value.requires_grad or is_adapter or id(value) in embeddings:
            state[name] = copy_of(value).cpu()
    return state


def load_adapters(model: Any, checkpoint: str, storage: Storage) -> None:
    """Loads each of the model's adapters that has a file. What is active and trained stays so."""
    import peft

    if isinstance(model, peft.PeftModel | peft.PeftMixedModel):
        folders = {name: "" if name == "default" else name for name in model.peft_config}
        prefix = ""
    else:  # A model of transformers saves its active adapter under a PeftModel's names.
        folders, prefix = dict.fromkeys(model.active_adapters()[:1], ""), "base_model.model."
    for name, folder in folders.items():
        path = Path(checkpoint, folder, ADAPTER_SAFE_WEIGHTS_NAME)
        if storage.call(path.exists):
            saved = load(storage.call(path.read_bytes))
            state = {key.removeprefix(prefix): value for key, value in saved.items()}
            peft.set_peft_model_state_dict(model, state, name)
