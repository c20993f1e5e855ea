"""The checkout's paths, and what the tests of deploy/ share."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from processes import TIMEOUT_S, run

CHECKOUT = Path(__file__).parents[3]
DEPLOY = CHECKOUT / "deploy"
TESTS = CHECKOUT / "tests" / "python"
HELPERS = TESTS / "helpers"
FIXTURES = TESTS / "fixtures"

needs_root = pytest.mark.skipif(
    os.getuid() != 0 or run("unshare", "--mount", "--net", "true").returncode != 0,
    reason="this user may not make namespaces, or become another",
)


def tool(name):
    path = CHECKOUT / "build" / "deploy-tools" / "bin" / name
    assert path.exists(), f"{name} is missing: run scripts/install-deploy-tools"
    return path


def output(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def documented(page, text):
    """The one block of code in docs/`page` that has `text`."""
    blocks = re.findall(r"^```\w*\n(.*?)^```", (CHECKOUT / "docs" / page).read_text(), re.M | re.S)
    (block,) = (block for block in blocks if text in block)
    return block


def directory(path, uid=0, mode=0o755):
    path.mkdir(parents=True, exist_ok=True)
    os.chown(path, uid, uid)
    path.chmod(mode)
    return path


class Processes:
    """Kills on exit those that still run."""

    def __init__(self):
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.communicate(timeout=TIMEOUT_S)

    def start(self, command, **options):
        self._started.append(subprocess.Popen(command, **options))
        return self._started[-1]


def terminate(process):
    process.terminate()
    return process.wait(TIMEOUT_S)
