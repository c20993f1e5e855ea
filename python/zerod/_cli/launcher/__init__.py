"""`python -m zerod launch`: a daemon and a named job, then PyTorch's elastic agent."""

from zerod._cli.launcher.arguments import add_arguments
from zerod._cli.launcher.run import launch, main

__all__ = ["add_arguments", "launch", "main"]
