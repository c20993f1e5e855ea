"""scripts/check-includes, on scratch trees. `make lint` runs it on the real one."""

import sys

import pytest

from deployed import CHECKOUT
from processes import run

SCRIPT = CHECKOUT / "scripts" / "check-includes"
TREE = {
    "kernels/rules.h": ['"zerod/dtype.h"'],
    "common/include/zerod/dtype.h": [],
    "common/layout.h": ['"kernels/rules.h"', '"zerod/v1/job.pb.h"'],
    "common/pool.h": ['"common/layout.h"', "<thread>"],
    "client/include/zerod/trainer.h": ['"zerod/dtype.h"'],
    "client/session.h": ['"zerod/trainer.h"'],
    "server/log.h": [],
    "server/daemon.h": ['"server/shard/shard.h"'],
    "server/tiers/tier.h": ['"server/log.h"'],
    "server/shard/shard.h": ["<map>", '"server/tiers/tier.h"'],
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
        ("kernels/b.cc", '"common/layout.h"', "kernels may not include common/layout.h"),
        ("examples/a.cc", '"client/session.h"', "examples may not include client/session.h"),
        ("client/include/a.h", '"client/session.h"', "header may not include client/session.h"),
        ("common/include/a.h", '"zerod/v1/job.pb.h"', "header may not include zerod/v1/job.pb.h"),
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


@pytest.mark.parametrize(
    ("file", "include", "what", "others"),
    [
        ("kernels/rules.h", '"pair.h"', "headers", ["kernels/pair.h:1"]),
        ("server/tiers/a.cc", '"server/shard/shard.h"', "components", ["server/shard/shard.h:2"]),
        ("server/shard/a.cc", '"server/daemon.h"', "components", ["server/daemon.h:1"]),
    ],
)
def test_each_step_of_a_cycle_is_named(tmp_path, file, include, what, others):
    result = check(tmp_path, TREE | {"kernels/pair.h": ['"kernels/rules.h"'], file: [include]})
    faults = dict(line.split(": ", 1) for line in result.stderr.splitlines())
    assert result.returncode == 1 and faults.keys() == {f"{file}:1", *others}
    assert all(f"{what} may not form a cycle" in fault for fault in faults.values())
