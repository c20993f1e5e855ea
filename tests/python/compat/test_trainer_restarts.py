"""A Trainer that is killed goes on from its job's last step, without a checkpoint."""

import json
import sys

import pytest

from frameworks import (
    PROGRAMS,
    SETTINGS,
    STAND_IN,
    assert_same,
    run_command,
    run_program,
    torchrun,
)

pytestmark = pytest.mark.timeout(1800)
matrix = pytest.mark.matrix
# Dropout draws random numbers. An epoch has four steps, and every second step is logged.
DROPOUT = {"attention_dropout": 0.2}
UNSAVED = {"save_strategy": "no", "logging_steps": 2}


def case_of(setting, arguments=UNSAVED, **more):
    return SETTINGS[setting] | {"resumes": False, "arguments": arguments} | more


def loader_arguments(workers):
    if workers == "persistent":
        return {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    return {"dataloader_num_workers": workers}


def undisturbed(case, folder):
    seen = run_program([*STAND_IN, *torchrun()], "trainer", {"run": case}, folder, **DROPOUT)
    return seen["run"]["whole"]


def assert_same_run(seen, expected, case):
    tolerance = 4e-3 if case["bf16"] else 1e-6
    assert_same(seen, expected, tolerance)
    for line, expected_line in zip(seen["logs"], expected["logs"], strict=True):
        # GRPO times a step after its commit, and a time is never the same twice.
        for key in (line.keys() | expected_line.keys()) - {"step_time"}:
            assert line[key] == pytest.approx(expected_line[key], rel=10 * tolerance, abs=1e-6), key


@pytest.mark.parametrize(
    "case, crashes",
    [
        pytest.param(case_of("stage2-fp32"), [("on_substep_end", 3)], id="once"),
        pytest.param(
            case_of("stage3-fp32"),
            [("on_step_begin", 0), ("on_step_end", 1), ("on_step_begin", 4), ("on_log", 6)],
            id="at-the-edges",
            marks=matrix,
        ),
        pytest.param(
            case_of("stage2-bf16", {"save_steps": 2}, lora=True),
            [("on_step_end", 2), ("on_substep_end", 5), ("on_train_end", 6)],
            id="with-checkpoints",
            marks=matrix,
        ),
        *(
            pytest.param(
                case_of("stage2-fp32", UNSAVED | loader_arguments(workers), data=data),
                [("on_step_end", 2), ("on_step_end", 3), ("on_step_end", 5)],
                id=f"{data}-with-{workers}-workers",
                marks=matrix,
            )
            for data, workers in [
                *(("augmented", workers) for workers in (0, 2, "persistent")),
                *(("generators", workers) for workers in (0, 1)),
                *(("rows", workers) for workers in (1, "persistent")),
                ("stream", 0),
            ]
        ),
        *(
            pytest.param(
                case_of("stage2-fp32", UNSAVED | {"max_steps": 8} | more, data="drawing"),
                [("on_step_end", 3), ("on_step_end", 4), ("on_step_end", 7)],
                id=f"drawing-on-{readers}",
                marks=matrix,
            )
            for readers, more in {
                "one-rank": {},
                "each-rank": {"accelerator_config": {"dispatch_batches": False}},
            }.items()
        ),
        pytest.param(
            # At stage 1 each rank pushes once, so the order of the pushes changes no bit.
            case_of("stage2-fp32", UNSAVED | {"num_iterations": 3}, trl="GRPO", stage=1),
            [("on_step_end", 2), ("on_step_end", 3), ("on_step_end", 4)],
            id="GRPO-with-reused-completions",
            marks=matrix,
        ),
        *(
            pytest.param(
                case_of(setting, trl=kind),
                [("on_substep_end", 3), ("on_step_end", 4)],
                id=kind,
                marks=matrix,
            )
            for kind, setting in {
                "SFT": "stage3-bf16",
                "DPO": "stage2-fp32",
                "GRPO": "stage3-fp32",
            }.items()
        ),
    ],
)
def test_the_launcher_restarts_it(tmp_path, case, crashes):
    launcher = [sys.executable, "-m", "zerod", "launch", "--num_gpus", 2]
    launcher += ["--max-restarts", len(crashes)]
    folder, cases = tmp_path / "killed", {"run": case | {"crashes": crashes}}
    seen = run_program(launcher, "trainer", cases, folder, **DROPOUT)["run"]["whole"]
    assert len(list(folder.glob("run/crashed-*"))) == len(crashes)
    output = (folder / "output.txt").read_text()
    assert "Trainer goes on after step" in output and "not in" not in output
    has_workers = bool(case["arguments"].get("dataloader_num_workers"))
    data = case.get("data", "rows")
    must_read = data in ("stream", "drawing") or (data != "rows" and has_workers)
    assert ("batches again" in output) == must_read
    assert_same_run(seen, undisturbed(case, tmp_path / "undisturbed"), case)


@matrix
def test_a_named_job_goes_on_under_any_launcher(tmp_path, start_daemon, monkeypatch):
    case = case_of("stage2-fp32")
    expected = undisturbed(case, tmp_path)
    monkeypatch.setenv("ZEROD_ADDRESS", start_daemon().address)
    monkeypatch.setenv("ZEROD_JOB", "named")
    cases = {"named": case | {"crashes": [("on_substep_end", 3)]}}
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    command = [*STAND_IN, *torchrun(), PROGRAMS / "with_trainer.py", tmp_path]
    run_command(command, tmp_path, status=1)
    for message in ("Trainer goes on after step 3", "Trainer takes no step"):
        seen = run_program([*STAND_IN, *torchrun()], "trainer", cases, tmp_path, **DROPOUT)
        assert message in (tmp_path / "output.txt").read_text()
        assert_same_run(seen["named"]["whole"], expected, case)
