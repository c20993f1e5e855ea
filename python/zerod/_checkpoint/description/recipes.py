"""A recipe says which files and tensors one kind of export has, or why there can be none."""

import json
import sys
from typing import Any

from torch import nn

Recipe = dict[str, Any]


class CannotExport(Exception):
    """The export would not load as the model that is trained. The message says why."""


def is_pretrained(model: nn.Module) -> bool:
    """Whether it is a model of transformers, which is not imported just to find that out."""
    module = sys.modules.get("transformers.modeling_utils")
    return module is not None and isinstance(model, module.PreTrainedModel)


def model_files(model: Any, untied: bool = False) -> dict[str, str]:
    """The files that `save_pretrained` writes beside the weights, for a model that has them."""
    if not is_pretrained(model):
        return {}
    config = json.loads(model.config.to_json_string())
    # The export fills in the dtype that it writes.
    config |= {"architectures": [type(model).__name__], "dtype": "<dtype>"}
    if untied:
        for section in (config, config.get("text_config") or {}):
            section["tie_word_embeddings"] = False
    files = {"config.json": json_file(config)}
    if model.can_generate():
        files["generation_config.json"] = model.generation_config.to_json_string()
    return files


def json_file(values: dict[str, Any]) -> str:
    """Sets are written as lists."""
    return json.dumps(values, indent=2, sort_keys=True, default=sorted) + "\n"
