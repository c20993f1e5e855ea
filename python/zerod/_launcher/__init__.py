"""`python -m zerod launch`: a daemon and a named job, then PyTorch's elastic agent."""

from zerod._launcher.arguments import add_arguments
from zerod._launcher.run import launch

__all__ = ["add_arguments", "launch"]
