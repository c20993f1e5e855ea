"""`python -m zerod plan`."""

import contextlib
import io
import json
import sys
from unittest import mock

from zerod.__main__ import main


def run_plan(tmp_path, config, *flags):
    """The exit status, and the output. In this process, which has imported PyTorch already."""
    file = tmp_path / "config.json"
    file.write_text(json.dumps(config))
    output = io.StringIO()
    with (
        mock.patch.object(sys, "argv", ["zerod", "plan", str(file), *map(str, flags)]),
        contextlib.redirect_stdout(output),
    ):
        return main(), output.getvalue()


def plan_of(tmp_path, config, millions, *flags):
    status, output = run_plan(tmp_path, config, "--parameters", f"{millions}M", "--json", *flags)
    assert status == 0
    return json.loads(output)
