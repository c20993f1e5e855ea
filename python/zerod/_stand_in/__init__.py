"""zerod under the name `deepspeed`, for programs that nobody is to edit.

`python -m zerod run` puts `path/` on PYTHONPATH and `bin/` on PATH. So every Python below it runs
`path/sitecustomize.py`, whose import hook makes the modules that `modules.py` lists.
"""
