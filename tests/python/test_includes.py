"""scripts/check-includes, on scratch trees. `make lint` runs it on the real one."""

import sys
from pathlib import Path

from processes import run

SCRIPT = Path(__file__).parents[2] / "scripts" / "check-includes"
TREE = {
    "kernels/rules.h": ['"zerod/dtype.h"'],
    "common/include/zerod/dtype.h": [],
    "common/layout.h": ['"kernels/rules.h"', '"zerod/v1/job.pb.h"'],
    "common/pool.h": ['"common/layout.h"', "<thread>"],
    "client/include/zerod/trainer.h": ['"zerod/dtype.h"'],
    "server/log.h": [],
    "server/coordinator/job.h": ['"common/layout.h"', '"absl/time/time.h"', "<vector>"],
    "server/coordinator/service.h": ['"server/coordinator/job.h"', "<grpcpp/grpcpp.h>"],
    "cli/main.cc": ['"zerod/trainer.h"'],
    "python/native/module.cc": ['"zerod/trainer.h"'],
    "tests/cpp/checks.h": ['"server/log.h"', '"zerod/trainer.h"'],
}


def check(root, tree):
    for name, includes in tree.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("".join(f"#include {each}\n" for each in includes))
    return run(sys.executable, SCRIPT, root)


def test_a_tree_in_order_passes_and_an_empty_one_does_not(tmp_path):
    assert check(tmp_path, {}).returncode == 1
    result = check(tmp_path, TREE)
    assert (result.returncode, result.stderr) == (0, "")


def test_each_wrong_include_is_named_with_its_place(tmp_path):
    wrong = [
        ("server/a.cc", "<zerod/trainer.h>", "client/include/zerod/trainer.h"),
        ("client/a.cc", '"server/log.h"', "server/log.h"),
        ("client/b.cc", '"../server/log.h"', "server/log.h"),
        ("common/a.cc", '"zerod/trainer.h"', "client/include/zerod/trainer.h"),
        ("kernels/a.cu", '"server/log.h"', "server/log.h"),
        ("cli/a.cc", '"server/log.h"', "server/log.h"),
        ("python/native/a.cc", '"server/log.h"', "server/log.h"),
        ("benchmarks/a.cc", '"tests/cpp/checks.h"', "tests/cpp/checks.h"),
        ("server/coordinator/a.cc", '"absl/time/clock.h"', "absl/time/clock.h (a clock)"),
        ("server/coordinator/b.cc", "<unistd.h>", "unistd.h (I/O)"),
        ("server/coordinator/c.cc", '"common/pool.h"', "common/pool.h -> thread (threads)"),
        ("server/coordinator/d.cc", '"service.h"', "service.h -> grpcpp/grpcpp.h (gRPC)"),
    ]
    result = check(tmp_path, TREE | {file: ["<map>", include] for file, include, _ in wrong})
    faults = dict(line.split(": ", 1) for line in result.stderr.splitlines())
    assert result.returncode == 1 and len(faults) == len(wrong)
    for file, _, ending in wrong:
        assert faults[f"{file}:2"].endswith(ending)
