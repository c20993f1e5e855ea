"""The files of tests/versions, and the script that finds their Pythons."""

import os
import re
import shutil
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from deployed import CHECKOUT
from processes import run


def test_the_oldest_versions_are_those_that_the_package_allows():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    text = (CHECKOUT / "tests/versions/oldest.txt").read_text()
    pinned = dict(re.findall(r"^([\w-]+)==(.+)", text, re.MULTILINE))
    for each in map(Requirement, project["dependencies"] + project["optional-dependencies"]["hf"]):
        (least,) = (bound.version for bound in each.specifier if bound.operator == ">=")
        assert Version(pinned[each.name]) == Version(least), each
    assert f"# Python {project['requires-python'].removeprefix('>=')}\n" in text


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def find_python(tmp_path):
    """Looks for this Python's version, where the PATH has only a shim that fails."""
    version = "{}.{}".format(*sys.version_info)
    (tmp_path / "tests/versions").mkdir(parents=True)
    (tmp_path / "tests/versions/some.txt").write_text(f"# Python {version}\n")
    write_program(tmp_path / f"bin/python{version}", "exit 127")
    for program in ("dirname", "sed"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    write_program(tmp_path / "scripts/install-conda-packages", "exit 1")
    script = shutil.copy(CHECKOUT / "scripts/find-python", tmp_path / "scripts")
    return version, lambda: run(script, "some", env={"PATH": tmp_path / "bin", "HOME": tmp_path})


def test_an_inactive_shim_is_passed_over_for_pyenvs_own_python(find_python, tmp_path):
    version, find = find_python
    write_program(tmp_path / f".pyenv/versions/{version}.1/bin/python", f'{sys.executable} "$@"')
    assert find().stdout == os.path.realpath(sys.executable) + "\n"


def test_a_python_that_cannot_be_had_is_an_error_that_says_what_to_do(find_python):
    version, find = find_python
    result = find()
    assert (result.returncode, result.stdout) == (1, "")
    assert f"pyenv install {version}" in result.stderr
