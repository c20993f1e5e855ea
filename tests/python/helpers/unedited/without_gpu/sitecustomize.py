"""Lifts the frameworks' checks for a GPU in the ranks of a launch, and changes nothing else."""

import os

if "LOCAL_RANK" in os.environ:
    # Not in a rank's children. Importing DeepSpeed starts a Python, which would import it again.
    paths = os.environ["PYTHONPATH"].split(os.pathsep)
    os.environ["PYTHONPATH"] = os.pathsep.join(p for p in paths if p != os.path.dirname(__file__))

    import deepspeed
    import transformers.training_args
    from accelerate.state import DistributedType, PartialState

    # accelerate would take each rank for the only one.
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_CPU)
    transformers.training_args.is_torch_bf16_gpu_available = lambda: True
    if "zerod" not in deepspeed.__version__:
        # It would first compile a faster all-reduce, for a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
