"""Trainers that reduce gradients and gather weights among themselves."""

from zerod._parallel.team.refresh import Refresh, RefreshBucket
from zerod._parallel.team.team import Team

__all__ = ["Refresh", "RefreshBucket", "Team"]
