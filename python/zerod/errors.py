"""The exceptions that zerod raises."""


class ZerodError(RuntimeError):
    """The base class of all of zerod's exceptions."""


class ConfigError(ZerodError, ValueError):
    """A setting, an argument, an optimizer or a model that zerod refuses."""


class Unavailable(ZerodError):
    """A daemon cannot be reached, or was lost."""


class TrainerLost(ZerodError):
    """A rank that the others cannot train without is gone. They can save, but take no steps."""


class BatchLost(ZerodError):
    """A daemon had to stop before the step could end, and the step's gradients went with it.

    The engine is back in the job, at the last step. Training can go on with that batch again.
    """


class StepTimeout(ZerodError, TimeoutError):
    """A wait outlasted `step_timeout_s`. The message names who was waited for."""


class CheckpointError(ZerodError):
    """A checkpoint cannot be saved or loaded. The job is as it was, and training can go on."""


class StorageTimeout(CheckpointError, TimeoutError):
    """The storage does not answer. To a script it is a CheckpointError like any other."""


class NonFiniteGradient(ZerodError):
    """Step after step was skipped, and no smaller loss scale is left to try."""


class RolledBack(ZerodError):
    """The job has gone back to its last checkpoint, and the engine with it.

    Training can go on once the script has put its data back to `step`.
    """

    def __init__(self, message: str, step: int) -> None:
        super().__init__(message, step)
        self.step = step

    def __str__(self) -> str:
        return str(self.args[0])
