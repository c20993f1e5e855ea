"""Lightning's DeepSpeedStrategy, with none of its checks lifted: the stand-in against DeepSpeed."""

import importlib.util

import pytest

from harness import IS_EMULATED

pytestmark = [
    pytest.mark.usefixtures("gpu"),
    pytest.mark.alone,
    pytest.mark.skipif(IS_EMULATED, reason="Lightning insists on CUDA"),
    pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="no transformers"),
]


@pytest.mark.parametrize("setting, is_fabric", [("stage3-fp32", False), ("stage2-bf16", True)])
def test_lightning_trains_and_resumes_as_on_deepspeed(tmp_path, setting, is_fabric):
    from frameworks import SETTINGS, compare_with_deepspeed, torchrun  # It is slow to import.

    cases = {setting: SETTINGS[setting] | {"fabric": is_fabric}}
    compare_with_deepspeed("lightning", cases, tmp_path, lambda: torchrun(1))
