"""What to use in place of DeepSpeed's names that zerod lacks."""

import re

# The first pattern that matches counts.
_ADVICE = {
    "data_pipeline|random_ltd|data_post_process": "let the script's own loader choose the data",
    "pipe|Pipe|LayerSpec|(train|eval)_batch$|reset_activation_shape": (
        "there is no pipeline parallelism, so use stage 3 or tensor_parallel.autotp_size"
    ),
    "moe|MoE|expert": "there is no expert parallelism, so keep all experts in the model at stage 3",
    r"sequence|ulysses|\.groups": "there is no sequence parallelism, so checkpoint activations",
    "rng_tracker|model_parallel|domino": "use tensor_parallel.autotp_size to split a model",
    "[Tt]ransformer|sparse_attention|module_inject": (
        "there are no replacement kernels, so use the model's own layers and torch.compile"
    ),
    "safe_[gs]et_local": "no rank has a partition, so use safe_get_full_* and safe_set_full_*",
    "compression|quantiz|[Oo]ne[Bb]it": "nothing is quantized, but bitsandbytes' layers work",
    "estimate_": "python -m zerod plan tells what memory a configuration takes",
    "profil": "use torch.profiler, or wall_clock_breakdown",
    "ds_to_universal": "a checkpoint loads on any number of ranks as it is",
    r"checkpoint\.constants": "to convert a checkpoint, run python -m deepspeed.utils.zero_to_fp32",
    "add_tuning_arguments": 'give the schedule in the "scheduler" section of the configuration',
    "deepspeed_io": "pass training_data= to initialize",
    "OnDevice": 'use torch.device("meta"), or zero.Init',
}


def advice_for(name: str) -> str:
    known = (advice for names, advice in _ADVICE.items() if re.search(names, name))
    return next(known, "docs/migration.md lists the names that zerod has")
