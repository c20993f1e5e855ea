"""Trainers that reduce gradients and share weights among themselves."""

from zerod._parallel.team.refresh import Refresh, RefreshBucket
from zerod._parallel.team.team import Call, Team

__all__ = ["Call", "Refresh", "RefreshBucket", "Team"]
