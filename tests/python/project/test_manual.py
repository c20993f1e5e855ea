"""The samples and links of README.md and docs/.

A sample is named by its page and by some text that only it has there. Each is in one table below.
"""

import contextlib
import fnmatch
import io
import json
import os
import re
import shlex
import shutil
import socket
import sys
import textwrap
from pathlib import Path

import pytest
import torch
import yaml

from deployed import CHECKOUT, DEPLOY, TESTS, output, tool
from pki import Authority
from processes import BIN, TIMEOUT_S, eventually, free_ports, preload, run

# Only the forked processes use these, so this one is spared the imports.
preload("transformers.models.llama.modeling_llama", "zerod.hf", "peft")

PAGES = {page.name: page for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]}
FENCED = re.compile(r"^ *(```+|~~~+)(.*?)\n(.*?)^ *\1$", re.MULTILINE | re.DOTALL)
PICTURES = ("text", "mermaid")

ENGINE = "engine, optimizer, *_ = zerod.initialize(model=model, config=CONFIG)\n"
OPTIMIZER = """
optimizer = torch.optim.AdamW(model.parameters())
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
"""
TRAINED = "assert engine.global_steps == len(loader)"
TRAINS = "train_on(engine)\n" + TRAINED

# The code that runs before each sample, and that which then checks it. `prelude` has more names.
PYTHON = {
    ("README.md", "zerod.initialize("): ("del os.environ['ZEROD_ADDRESS']", TRAINED),
    ("training.md", "zerod.initialize("): ("", TRAINED + " and Path('run/latest').exists()"),
    ("optimizers.md", "Adafactor"): ("", TRAINS),
    ("training.md", "add_param_group"): (
        "model.encoder = torch.nn.Linear(2, 2).requires_grad_(False)\n"
        "Adapter = lambda: torch.nn.Linear(2, 2)\n" + ENGINE,
        TRAINS + " and 'adapter.weight' in engine.full_state_dict()",
    ),
    ("elastic.md", "loader.until("): ("", "assert engine.global_samples == 2 * 512"),
    ("checkpoints.md", "engine.resumed"): (
        ENGINE + "epoch = 7",
        "assert engine.load_checkpoint('run')[1] == {'epoch': 7}",
    ),
    ("checkpoints.md", "zerod.connect("): (
        "os.environ['ZEROD_JOB'] = 'finetune'\n" + ENGINE + "train_on(engine)\n"
        "model, evaluated = make_model(seed=1), []\nevaluate = lambda *a: evaluated.append(a)",
        "assert evaluated == [(model, len(loader))]\n"
        "assert torch.equal(model.lm_head.weight, engine.module.lm_head.weight)",
    ),
    ("stage3.md", "zero.Init()"): (
        "directory = 'saved'\nmodel.save_pretrained(directory)\nsaved = model.lm_head.weight",
        "assert torch.equal(engine.full_state_dict()['lm_head.weight'], saved)\n" + TRAINS,
    ),
    ("stage3.md", "modifier_rank=0"): (
        "CONFIG['zero_optimization'] = {'stage': 3, 'param_persistence_threshold': 0}\n"
        + ENGINE
        + "layer = model.lm_head",
        "assert engine.full_state_dict()['lm_head.weight'].std() > 0.9",
    ),
    ("tensor-parallel.md", "DistributedSampler("): (
        ENGINE + "from torch.utils.data import DistributedSampler\ndata = dataset",
        "assert len(sampler) == len(data)",
    ),
    ("migration.md", "import zerod as deepspeed"): (
        "",
        "engine, *_ = deepspeed.initialize(\n"
        "    model=model, optimizer=FusedAdam(model.parameters()), config=CONFIG)\n" + TRAINS,
    ),
    ("migration.md", "DistributedDataParallel"): (OPTIMIZER, TRAINED),
    ("migration.md", "from zerod.hf import"): ("", "assert Trainer is zerod.hf.Trainer"),
    ("hugging-face.md", "trainer.train()"): (
        "train = test = dataset[:8]",
        "assert trainer.engine.global_steps == 3 and Path('out/model.safetensors').exists()",
    ),
    ("hugging-face.md", "trl.DPOConfig"): (
        "import trl",
        "assert args.learning_rate == trl.DPOConfig.learning_rate",
    ),
    ("hugging-face.md", "peft.LoraConfig"): (
        "model.save_pretrained('gpt2')  # A directory of that name comes before the hub.\n"
        "CONFIG |= {'zero_optimization': {'stage': 3}, 'bf16': {'enabled': True}}",
        ENGINE + TRAINS,
    ),
    ("hugging-face.md", "accelerator.prepare("): (
        OPTIMIZER + "Path('ds_config.json').write_text('{\"zero_optimization\": {\"stage\": 2}}')\n"
        "loader = torch.utils.data.DataLoader(dataset[:8], 2)\n"
        "before = model.lm_head.weight.detach().clone()",
        "assert not torch.equal(model.lm_head.weight, before)",
    ),
}
# What is made smaller, so that a sample ends soon.
SHORTER = {"until(10_000)": "until(2)", "step % 1000": "step % 2", 'steps": 1000': 'steps": 2'}

# Each is laid over an optimizer, and trains. Then this must hold.
CONFIGURATIONS = {
    ("configuration.md", '"train_micro_batch_size_per_gpu"'): "engine.global_steps == 2",
    ("availability.md", '"replicas"'): "'copies: 2 of 2' in status",
    ("checkpoints.md", '"every_steps"'): "eventually(Path('run/latest').exists)",
    ("memory.md", '"int8"'): "engine.global_steps == 4 and model.dtype == torch.bfloat16",
    ("memory.md", '"nvme_path"'): "any(Path('nvme').rglob('zerod-*.state'))",
}

# Each has a test of its own below.
PLAN = ("memory.md", "zerod plan")
SPLIT = ("tensor-parallel.md", '"autotp_size"')
MIGRATE = ("migration.md", "zerod launch")
LAUNCH = ("launcher.md", "--num_gpus")
LAUNCH_NODES = ("launcher.md", "--num_nodes")
SECURE = ("security.md", "openssl req")
JOIN = ("operations.md", "--join")
ELECT = ("availability.md", "--etcd")
GPUS = ("gpu.md", "zerod --gpu")
STATUS = ("monitoring.md", "$ zeroctl status")
CMAKE = ("cpp-client.md", "find_package")
COMPONENT = ("kubernetes.md", "components:")
COMMANDS = [PLAN, SPLIT, MIGRATE, LAUNCH, LAUNCH_NODES, SECURE, JOIN, ELECT]
COMMANDS += [GPUS, STATUS, CMAKE, COMPONENT]

# Stubs take the frameworks' place here. The tests in compat/ run the real ones.
RECIPES = [
    ("README.md", "zerod run"),
    ("frameworks.md", "-- deepspeed"),
    ("frameworks.md", "-- torchrun"),
    ("frameworks.md", "accelerate launch"),
    ("frameworks.md", "trl sft"),
    ("frameworks.md", "--strategy"),
    ("frameworks.md", "llamafactory-cli"),
    ("frameworks.md", "--max-restarts"),
]

# The test that takes each from the page.
ELSEWHERE = {
    ("kubernetes.md", "resources:"): "deploy/test_kubernetes.py",
    ("monitoring.md", "grpcurl "): "deploy/test_dashboards.py",
    ("monitoring.md", "scrape_configs:"): "deploy/test_dashboards.py",
    ("systemd.md", "setfacl"): "deploy/test_systemd.py",
    ("systemd.md", "openssl req"): "deploy/test_systemd.py",
    ("systemd.md", "ZEROD_FLAGS="): "deploy/test_systemd.py",
}

# Of these, only the targets, the files and the flags of zeroctl are checked.
NOT_RUN = {
    ("README.md", "make demo"): "It builds the project, and runs these tests.",
    ("contributing.md", "make install-dev"): "It builds the project, and runs these tests.",
    ("contributing.md", "ZEROD_SIM_SEEDS"): "It takes minutes; ctest runs fewer seeds.",
    ("installing.md", "make wheel"): "It compiles; `make check-wheel` builds and installs one.",
    ("installing.md", "git clone"): "It compiles, from a URL that is the reader's.",
    ("cpp-client.md", "cmake --install"): "It compiles; tests/package_test.sh installs a build.",
    ("gpu-checks.md", "make gpu-bundle"): "It needs nvcc, and then a GPU.",
    ("gpu-checks.md", "--rehearse"): "It takes minutes; test_gpu_step.py rehearses a part.",
    ("systemd.md", "make deb"): "It needs a running systemd; test_systemd.py has a stand-in.",
    ("kubernetes.md", "docker build"): "It needs a container engine and a registry.",
    ("kubernetes.md", "kubectl apply"): "It needs a cluster; test_kubernetes.py has a stand-in.",
    ("kubernetes.md", "kill -HUP"): "It needs a cluster.",
    ("kubernetes.md", "scrape_configs:"): "The tests' promtool is built without that discovery.",
}


def samples(page):
    blocks = FENCED.findall(PAGES[page].read_text())
    return [textwrap.dedent(text) for _, language, text in blocks if language not in PICTURES]


def sample(name, changes=()):
    """With each key of `changes` replaced. No address of the manual's may be left."""
    page, mark = name
    (text,) = (text for text in samples(page) if mark in text)
    for old, new in dict(changes).items():
        text = text.replace(old, str(new))
    assert not re.search(r":7460\b|:2379\b|\b(0|10)\.0\.0\.\d", text), text
    return text


def test_every_sample_is_run_or_has_a_reason():
    entered = [*PYTHON, *CONFIGURATIONS, *COMMANDS, *RECIPES, *ELSEWHERE, *NOT_RUN]
    for page, mark in entered:
        found = sum(mark in text for text in samples(page))
        assert found == 1, f"{found} samples of {page} have {mark!r}"
    for page in PAGES:
        for text in samples(page):
            found = sum(page == its_page and mark in text for its_page, mark in entered)
            assert found == 1, f"this sample of {page} is in {found} tables:\n{text}"
    for (page, mark), test in ELSEWHERE.items():
        assert f'documented("{page}", "{mark}")' in (TESTS / test).read_text()


def prose(path):
    return FENCED.sub("", path.read_text())


def anchors(path):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_resolves_and_the_readme_leads_to_every_page():
    broken, listed = [], {"README.md"}
    for name, page in PAGES.items():
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)", prose(page)):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{name}: {link}")
            if name == "README.md":
                listed.add(target.name)
    assert not broken
    assert PAGES.keys() <= listed


def test_the_migration_page_lists_the_names_of_the_stand_in():
    """The error for a name that zerod lacks sends its reader there."""
    from zerod._stand_in.modules import _NAMES

    section = prose(PAGES["migration.md"]).split("### The names")[1].split("###")[0]
    listed = re.findall(r"`(.+?)`", section)
    names = {name for module, members in _NAMES.items() for name in (module, *members) if name}
    # Two are zerod's own, and the last exists only for transformers to replace.
    names -= {"load_safetensors", "Mismatches", "zero_wrapper_for_fp_tensor_constructor"}
    assert not names.difference(*(fnmatch.filter(names, pattern) for pattern in listed))


def prelude():
    """The names that the samples leave to their reader."""
    import peft
    from transformers import AutoConfig, AutoModelForCausalLM, BatchEncoding

    import zerod.hf
    from llamas import make_batch, make_model, make_sample

    loader = [BatchEncoding(make_batch(i)) for i in range(4)]

    def train_on(engine):
        for batch in loader:
            engine.backward(engine(**batch).loss)
            engine.step()

    config = {"optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 2}}
    Path("ds_config.json").write_text(json.dumps(config))
    return {
        "os": os,
        "Path": Path,
        "peft": peft,
        "torch": torch,
        "zerod": zerod,
        "AutoConfig": AutoConfig,
        "AutoModelForCausalLM": AutoModelForCausalLM,
        "eventually": eventually,
        "make_model": make_model,
        "train_on": train_on,
        "CONFIG": config,
        "model": make_model(),
        "loader": loader,
        "dataset": [make_sample(i) for i in range(1024)],
    }


def execute(state, directory, address, *parts):
    """Later calls have the names of earlier ones."""
    if not hasattr(state, "names"):
        os.chdir(directory)
        os.environ["ZEROD_ADDRESS"] = address
        state.names = prelude()
    for part in parts:
        exec(part, state.names)


def close_engine(state):
    if engine := state.names.get("engine"):
        engine.close()


@pytest.fixture
def daemon(start_daemon, tmp_path):
    return start_daemon("--checkpoint-root", tmp_path, "--threads", "1", "--log-level", "error")


@pytest.mark.parametrize("name", PYTHON, ids=" ".join)
def test_python(name, daemon, launch, tmp_path):
    addresses = dict.fromkeys(["127.0.0.1:7460", "10.0.0.1:7460"], daemon.address)
    before, after = PYTHON[name]
    (trainer,) = launch(1, alone=True)
    text = sample(name, addresses | SHORTER)
    trainer.call(execute, tmp_path, daemon.address, before, text, after)
    trainer.call(close_engine)


@pytest.mark.parametrize("name", CONFIGURATIONS, ids=" ".join)
def test_configuration(name, daemon, start_daemon, launch, tmp_path):
    (nvme := tmp_path / "nvme").mkdir()
    start_daemon("--join", daemon.address, "--checkpoint-root", tmp_path, "--nvme-dir", nvme)
    text = sample(name, {"127.0.0.1:7460": daemon.address, "/local/nvme": nvme, **SHORTER})
    (trainer,) = launch(1, alone=True)
    steps = f"CONFIG |= {json.loads(text)!r}", ENGINE, "train_on(engine)"
    trainer.call(execute, tmp_path, daemon.address, *steps)
    status = f"status = {daemon.zeroctl('status').stdout!r}"
    trainer.call(execute, tmp_path, daemon.address, status, f"assert {CONFIGURATIONS[name]}")
    trainer.call(close_engine)


def python_m_zerod(_, directory, line):
    """Returns what it printed itself."""
    from zerod.__main__ import main

    os.chdir(directory)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    python, flag, *sys.argv = shlex.split(line, comments=True)
    assert [python, flag, sys.argv[0]] == ["python", "-m", "zerod"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main() == 0
    return printed.getvalue()


@pytest.fixture
def project(tmp_path):
    """A directory with the manual's configuration, less its daemons, and a script that is spared
    PyTorch's import: it only asks for the launch's daemon, and leaves a file with its arguments."""
    config = json.loads(sample(next(iter(CONFIGURATIONS)), {"127.0.0.1:7460": ""}))
    del config["zerod"]
    (tmp_path / "ds_config.json").write_text(json.dumps(config))
    (tmp_path / "train.py").write_text(
        "import os, pathlib, subprocess, sys\n"
        f"subprocess.check_call(['{BIN}/zeroctl', '--address', os.environ['ZEROD_ADDRESS'], "
        "'status'])\n"
        "pathlib.Path(os.environ['RANK'] + '.ran').write_text(' '.join(sys.argv[1:]))\n"
    )
    return tmp_path


def test_plan_prints_what_the_manual_shows(project, launch):
    command, shown = sample(PLAN).removeprefix("$ ").split("\n", 1)
    assert launch(1, alone=True)[0].call(python_m_zerod, project, command) == shown


def test_the_tensor_parallel_configuration_loads(project, launch):
    (project / "split.json").write_text(sample(SPLIT))
    command = "python -m zerod plan split.json --parameters 1e6 --trainers 2"
    assert "stage 2" in launch(1, alone=True)[0].call(python_m_zerod, project, command)


@pytest.mark.parametrize(("name", "ranks"), [(MIGRATE, 1), (LAUNCH, 4), (LAUNCH_NODES, 2)], ids=str)
def test_launches(name, ranks, project, launch):
    here = f"127.0.0.1 --master_port {free_ports(1)[0]}"
    lines = sample(name, {"10.0.0.1": here}).splitlines()
    shells = launch(len(lines), alone=True)
    for each, line in zip(shells, lines, strict=True):
        each.submit(python_m_zerod, project, line)
    for each in shells:
        each.result()
    assert {file.stem for file in project.glob("*.ran")} == set(map(str, range(ranks)))
    assert (project / "0.ran").read_text().startswith("--local_rank=0")


def run_recipe(state, directory, line):
    os.environ["PATH"] = f"{directory}:{os.environ['PATH']}"
    python_m_zerod(state, directory, re.sub(r"^\w+=\w+ ", "", line))


@pytest.mark.parametrize("name", RECIPES, ids=" ".join)
def test_zerod_stands_in_for_deepspeed_in_each_recipe(name, project, launch):
    stub = (
        f"#!{sys.executable}\n"
        "import importlib.metadata, pathlib\n"
        "pathlib.Path('version').write_text(importlib.metadata.version('deepspeed'))\n"
    )
    for program in ("train.py", "python", "torchrun", "accelerate", "trl", "llamafactory-cli"):
        (project / program).write_text(stub)
        (project / program).chmod(0o755)
    for line in sample(name).splitlines():
        launch(1, alone=True)[0].call(run_recipe, project, line)
        version = (project / "version").read_text()
        assert version.endswith("+zerod") and f"`{version}`" in prose(PAGES["frameworks.md"])
        (project / "version").unlink()


# A daemon would keep its terminal. Here the script goes on once it is ready, and ends it on exit.
SHELL_PRELUDE = f"""
set -eu
PATH={shlex.quote(str(BIN))}:$PATH
daemons=()
trap 'kill "${{daemons[@]}}"' EXIT
zerod() {{
  exec {{ready}}< <(exec timeout {TIMEOUT_S} zerod "$@")
  daemons+=($!)
  read -r -u $ready
}}
"""
CLIENT = "ZEROD_TOKEN_FILE=tokens ZEROD_TLS_CA=tls.crt ZEROD_TLS_NAME=zerod"


def status_after(directory, *parts):
    """Runs the parts as one script, and then `zeroctl status`."""
    script = "\n".join([SHELL_PRELUDE, *parts, "zeroctl status --json > status.json"])
    output("bash", "-c", script, cwd=directory)
    return json.loads((directory / "status.json").read_text())


def addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


def make_keys():
    """The commands for the files that other pages take from the one on security."""
    return sample(SECURE, {"0.0.0.0:7460": "", "node1:7460": ""}).split("\n\n")[0]


def test_a_daemon_with_tokens_and_tls(tmp_path):
    (address,) = addresses(1)
    script = sample(SECURE, {"0.0.0.0:7460": address, "node1:7460": address})
    status = status_after(tmp_path, "torchrun() { touch trained; }", script)
    assert len(status["daemons"]) == 1 and (tmp_path / "trained").exists()


def test_a_second_daemon_joins(tmp_path):
    first, second = addresses(2)
    script = sample(JOIN, {"10.0.0.1:7460": first, "10.0.0.2:7460": second})
    status = status_after(tmp_path, make_keys(), script, f"export ZEROD_ADDRESS={first} {CLIENT}")
    assert {daemon["address"] for daemon in status["daemons"]} == {first, second}


def test_a_daemon_is_elected_through_etcd(start_etcd, tmp_path):
    """One host stands for all three, and one member for etcd."""
    authority = Authority(tmp_path, "etcd-ca")
    cert, key = authority.issue("etcd")
    etcd = start_etcd(f"--cert-file={cert}", f"--key-file={key}", scheme="https").await_ready()
    (address,) = addresses(1)
    changes = {f"https://etcd{i}:2379": etcd.url for i in (1, 2, 3)}
    changes |= {f"{host}:7460": address for host in ("0.0.0.0", "node1", "node2", "node3")}
    changes |= {"/var/lib/zerod": "state", "etcd-ca.crt": authority.cert}
    keys = sample(JOIN, {"10.0.0.1:7460": "", "10.0.0.2:7460": ""}).splitlines()[0]
    parts = make_keys(), keys, "mkdir state", sample(ELECT, changes), f"export {CLIENT}"
    assert [daemon["address"] for daemon in status_after(tmp_path, *parts)["daemons"]] == [address]


def test_only_the_lack_of_gpus_stops_the_daemon_that_wants_them():
    program, *flags = shlex.split(sample(GPUS), comments=True)
    without_gpus = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = run(BIN / program, "--listen", "127.0.0.1:0", *flags, env=without_gpus)
    assert result.returncode == 1 and re.search("--gpu: .*(driver|CUDA|device)", result.stderr)


def test_status_has_the_lines_that_the_manual_shows(daemon, launch, tmp_path):
    """They are compared without their numbers, which are one run's."""

    def form(text):
        return re.sub(r"\d[\d.,]*([kKMB]\b| m?s\b)?", "N", text)

    trainers = launch(2)
    steps = "os.environ['ZEROD_JOB'] = 'finetune'", ENGINE, "train_on(engine)"
    for trainer in trainers:
        (directory := tmp_path / str(trainer.pid)).mkdir()
        trainer.submit(execute, directory, daemon.address, *steps)
    for trainer in trainers:
        trainer.result()
    shown = sample(STATUS, {", of ann": "", "node2": socket.gethostname()})
    command, _, job, times, slowest = form(shown).splitlines()
    eventually(lambda: daemon.job()["phase"] == "computing")
    printed = form(daemon.zeroctl(*command.split()[2:]).stdout)
    assert job in printed and slowest in printed
    assert times.startswith("  last step N: ") and "  last step N: " in printed


def test_the_cmake_lines_are_those_of_the_example_that_the_package_test_builds():
    example = (CHECKOUT / "examples" / "cpp" / "CMakeLists.txt").read_text()
    lines = sample(CMAKE, {"my_trainer": "linear_regression"}).splitlines()
    assert set(lines) <= {line.strip() for line in example.splitlines()}


def test_the_component_builds_with_the_first_kustomization(tmp_path):
    site = yaml.safe_load(sample(("kubernetes.md", "resources:")))
    for key, entries in yaml.safe_load(sample(COMPONENT)).items():
        site[key] = site.get(key, []) + entries
    shutil.copytree(DEPLOY, tmp_path / "deploy")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "kustomization.yaml").write_text(yaml.safe_dump(site))
    images = re.findall(r"image: (\S+)", output(tool("kustomize"), "build", tmp_path / "site"))
    assert set(images) == {f"{each['newName']}:{each['newTag']}" for each in site["images"]}


def test_samples_that_cannot_run_name_real_targets_files_and_flags():
    text = re.sub(r"#.*", "", "".join(sample(name) for name in NOT_RUN))

    def found(pattern):
        matches = set(re.findall(pattern, text))
        assert matches, f"no sample has {pattern}"
        return matches

    targets = re.findall(r"^([\w-]+):", (CHECKOUT / "Makefile").read_text(), re.MULTILINE)
    assert found(r"\bmake ([\w-]+)") <= set(targets)
    files = found(r"(?:\.ci|benchmarks|deploy|scripts|tests)/[\w./-]+")
    assert not [file for file in files if not (CHECKOUT / file).exists()]
    stages = re.findall(r" AS (\w+)", (DEPLOY / "Dockerfile").read_text())
    assert found(r"--target (\w+)") <= set(stages)
    known = re.findall(r"^  ([\w-]+)", output(BIN / "zeroctl", "--help"), re.MULTILINE)
    words = {word for line in found(r"zeroctl (.+)") for word in line.split() if "/" not in word}
    assert words <= set(known)
