"""The commands of `python -m zerod`."""
