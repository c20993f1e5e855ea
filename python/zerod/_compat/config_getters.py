"""The configuration's values, under the names of DeepSpeed's methods."""

import torch

from zerod._config import Config


class ConfigGetters:
    _config: Config

    def fp16_enabled(self) -> bool:
        return self._config.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self._config.dtype == torch.bfloat16

    def torch_autocast_enabled(self) -> bool:
        return self._config.autocast_dtype is not None

    def torch_autocast_dtype(self) -> torch.dtype | None:
        return self._config.autocast_dtype

    def managed_gradient_accumulation(self) -> bool:
        return self._config.manages_accumulation

    def gradient_clipping(self) -> float:
        return self._config.gradient_clipping

    def zero_optimization_stage(self) -> int:
        return self._config.stage

    def zero_optimization(self) -> bool:
        return self._config.stage > 0

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return self._config.gathers_on_save

    def steps_per_print(self) -> int | None:
        return self._config.reports.every_steps or None

    def wall_clock_breakdown(self) -> bool:
        return self._config.reports.wall_clock

    def autotp_size(self) -> int:
        return self._config.tensor_parallel

    @property
    def mp_world_size(self) -> int:
        return self._config.tensor_parallel
