"""The manifests and the image. No cluster or container engine runs: pods.py plays their part."""

import base64
import copy
import json
import os
import re
import runpy
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

import sandbox
from deployed import CHECKOUT, DEPLOY, Processes, documented, needs_root, output, terminate
from metrics import Scrape
from pods import ApiServer, Cluster, Pod, build, find
from processes import BIN, eventually, run

MANIFESTS = DEPLOY / "kubernetes"
DOCKERFILE = (DEPLOY / "Dockerfile").read_text()
WORKLOADS = "StatefulSet", "DaemonSet", "Job"
# Each with the example's trainers, and its components.
LAYOUTS = {
    "statefulset": (["statefulset", "trainers"], []),
    "per-node": (["per-node", "trainers-per-node"], ["checkpoints"]),
    "highly-available": (["statefulset", "trainers"], ["highly-available"]),
    "gpu": (["gpu", "trainers-per-node"], []),
}


@pytest.fixture(scope="module")
def layouts(tmp_path_factory):
    """The objects of each layout, and of the manual's own kustomization."""
    top = tmp_path_factory.mktemp("layouts")
    (top / "deploy").symlink_to(DEPLOY)
    texts = {"manual": documented("kubernetes.md", "resources:")}
    for name, parts in LAYOUTS.items():
        resources, components = ([f"../deploy/kubernetes/{p}" for p in part] for part in parts)
        texts[name] = yaml.safe_dump({"resources": resources, "components": components})
    secrets = make_secrets(top / "keys", "demo")
    for name, text in texts.items():
        (top / name).mkdir()
        (top / name / "kustomization.yaml").write_text(text)
    return {name: build(top / name) + secrets for name in texts}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Processes() as processes:
        server = ApiServer(tmp_path_factory.mktemp("api"), processes)
        runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "handler": "nvidia"}
        assert server.create(runtime | {"metadata": {"name": "nvidia"}}, is_dry=False)[0] == 201
        yield server


@pytest.fixture
def make_cluster(layouts, tmp_path):
    with ExitStack() as stack:
        processes = stack.enter_context(Processes())
        yield lambda name: stack.enter_context(Cluster(tmp_path, layouts[name], processes))


def make_secrets(*arguments):
    return list(yaml.safe_load_all(output(MANIFESTS / "make-secrets", *arguments)))


def make_namespace(api, layout, name):
    namespace = copy.deepcopy(find(layout, "Namespace"))
    namespace["metadata"]["name"] = name
    assert api.create(namespace, is_dry=False) == (201, "")
    return name


def pod_of(workload):
    template = copy.deepcopy(workload["spec"]["template"])
    for claim in workload["spec"].get("volumeClaimTemplates", []):
        name = claim["metadata"]["name"]
        template["spec"]["volumes"] += [
            {"name": name, "persistentVolumeClaim": {"claimName": name}}
        ]
    metadata = template["metadata"] | {"name": "pod"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]}


def run_script(state, path, *arguments):
    sys.argv = [path, *map(str, arguments)]
    runpy.run_path(path, run_name="__main__")


def train(launch, cluster, nodes, steps):
    """Runs a pod of the Job on each of `nodes`, until the job has taken so many steps."""
    trainers = launch(len(nodes), alone=True)
    for index, (trainer, node) in enumerate(zip(trainers, nodes, strict=True)):
        pod = Pod(cluster, "Job", f"trainers-{steps}-{index}", node)
        _, script = pod.container["command"]
        options = pod.sandbox()
        options["mounts"][script] = CHECKOUT / "examples" / os.path.basename(script), False
        trainer.call(sandbox.confine, pod.environ | {"USER": "trainer"}, **options)
    for trainer in trainers:
        trainer.submit(run_script, script, steps, *pod.arguments[1:])
    for trainer in trainers:
        trainer.result()
        trainer.kill()


def await_ready(*pods):
    eventually(lambda: all(pod.passes("readinessProbe") for pod in pods))


def status(pod):
    return json.loads(pod.zeroctl("status", "--json"))


def transports(pod):
    samples = pod.visit("metrics", Scrape).samples
    return {s.labels["transport"] for s in samples if "transport" in s.labels and s.value > 0}


def test_every_kustomization_is_in_a_layout():
    used = {name for parts in LAYOUTS.values() for part in parts for name in part}
    assert used == {path.parent.name for path in MANIFESTS.glob("*/kustomization.yaml")}


@pytest.mark.parametrize("name", [*LAYOUTS, "manual"])
def test_the_api_server_takes_each_object_and_admits_each_pod(api, layouts, name):
    namespace = make_namespace(api, layouts[name], name)
    for item in layouts[name]:
        if item["kind"] != "Namespace":
            assert item["metadata"].get("namespace") == (
                None if item["kind"] == "Secret" else "zerod"
            )
            assert api.create(item, namespace) == (201, ""), item["kind"]
        if item["kind"] in WORKLOADS:
            assert api.create(pod_of(item), namespace) == (201, ""), item["kind"]


def test_the_api_server_is_strict_and_only_host_paths_need_privilege(api, layouts):
    restricted = make_namespace(api, layouts["statefulset"], "restricted")
    misspelt = copy.deepcopy(find(layouts["statefulset"], "StatefulSet"))
    misspelt["spec"]["replica"] = 1
    assert 'unknown field "spec.replica"' in api.create(misspelt, restricted)[1]
    for kind in ("DaemonSet", "Job"):
        pod = pod_of(find(layouts["gpu"], kind))
        assert "violates PodSecurity" in api.create(pod, restricted)[1]
        pod["spec"].pop("initContainers", None)
        for volume in pod["spec"]["volumes"]:
            if volume.pop("hostPath", None):
                volume["emptyDir"] = {}
        assert api.create(pod, restricted) == (201, "")


def test_selectors_and_time_outs_fit_the_pods(layouts):
    objects = layouts["gpu"]
    pods = {kind: find(objects, kind)["spec"]["template"] for kind in WORKLOADS}

    def chosen(labels):
        return {k for k, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()}

    budget, service = (find(objects, kind)["spec"] for kind in ("PodDisruptionBudget", "Service"))
    assert (
        chosen(budget["selector"]["matchLabels"]) == chosen(service["selector"]) == {"StatefulSet"}
    )
    policy = find(objects, "NetworkPolicy")["spec"]
    assert chosen(policy["podSelector"]["matchLabels"]) == {"StatefulSet", "DaemonSet"}
    callers = [chosen(each["podSelector"]["matchLabels"]) for each in policy["ingress"][0]["from"]]
    assert callers == [{"StatefulSet", "DaemonSet"}, {"Job"}]
    for kind in ("StatefulSet", "DaemonSet"):
        spec = pods[kind]["spec"]
        flags = dict(each.split("=") for each in spec["containers"][0]["args"])
        minutes = int(flags["--shutdown-timeout"].removesuffix("m"))
        assert spec["terminationGracePeriodSeconds"] >= 60 * minutes + 10
        assert set(flags) <= set(re.findall("--[a-z-]+", output(BIN / "zerod", "--help")))
    assert "--gpu" in flags and "nvidia.com/gpu" not in json.dumps(spec["containers"])


def test_secrets_are_kept_when_a_user_is_added(tmp_path):
    (daemon, etcd, ann), (later, same_etcd, same, _) = (
        make_secrets(tmp_path, "ann"),
        make_secrets(tmp_path, "ann", "an"),
    )
    before, after = (
        base64.b64decode(each["data"].pop("tokens")).decode() for each in (daemon, later)
    )
    assert (daemon, etcd, ann) == (later, same_etcd, same) and after.startswith(before)
    assert after.split()[1::2] == ["root", "ann", "an"]
    assert base64.b64decode(ann["data"]["token"]).decode() == after.splitlines(True)[1]
    assert (tmp_path / "tokens").stat().st_mode & 0o077 == 0
    for wrong in ([], [tmp_path, "Ann"], [tmp_path, "a admin"], [tmp_path, "root"]):
        result = run(MANIFESTS / "make-secrets", *wrong)
        assert (result.returncode, result.stdout) == (2, "")


@needs_root
def test_the_statefulset_trains_and_comes_back_at_other_addresses(make_cluster, launch):
    cluster = make_cluster("statefulset")
    first, second = (Pod(cluster, "StatefulSet", f"zerod-{i}", f"node{i}") for i in range(2))
    second.start_daemon()
    eventually(lambda: second.passes("livenessProbe"))
    assert not second.passes("readinessProbe")
    await_ready(first.start_daemon(), second)
    train(launch, cluster, ["node2", "node3"], steps=2)
    assert transports(first) == transports(second) == {"grpc"}

    assert terminate(first.process) == 0
    first = Pod(cluster, "StatefulSet", "zerod-0", "node4").start_daemon()
    await_ready(first, second)
    train(launch, cluster, ["node2"], steps=3)
    (job,) = status(second)["jobs"]
    assert (job["name"], job["owner"], job["step"], len(job["shards"])) == ("demo", "demo", 3, 2)


@needs_root
def test_the_highly_available_layout_outlasts_its_coordinators_node(make_cluster, launch):
    cluster = make_cluster("highly-available")
    etcd, daemons = (
        [Pod(cluster, "StatefulSet", f"{name}-{i}", f"node{i}") for i in range(3)]
        for name in ("etcd", "zerod")
    )
    await_ready(*(pod.start_daemon() for pod in etcd))
    await_ready(daemons[0].start_daemon())
    await_ready(*(pod.start_daemon() for pod in daemons[1:]))
    train(launch, cluster, ["node3"], steps=2)
    assert status(daemons[1])["jobs"][0]["copies"] == 2

    for pod in (etcd[0], daemons[0]):
        pod.process.kill()
    eventually(lambda: not daemons[1].passes("readinessProbe"))
    await_ready(*daemons[1:])
    train(launch, cluster, ["node3"], steps=3)
    (job,) = status(daemons[1])["jobs"]
    assert (job["step"], job["applied_attempts"], job["failovers"]) == (3, 1, 1)


@needs_root
def test_trainers_reach_their_nodes_daemon_over_shm_also_in_its_next_pod(make_cluster, launch):
    cluster = make_cluster("per-node")
    assert find(cluster.objects, "StatefulSet")["spec"]["replicas"] == 1
    coordinator = Pod(cluster, "StatefulSet", "zerod-0", "node0").start_daemon()
    for steps in (1, 2):
        local = Pod(cluster, "DaemonSet", f"zerod-node-{steps}", "node1").start_daemon()
        await_ready(coordinator, local)
        train(launch, cluster, ["node1"], steps)
        assert (transports(local), transports(coordinator)) == ({"shm"}, {"grpc"})
        coordinator.zeroctl("checkpoint", "demo", "/checkpoints/demo/run")
        assert len(status(local)["daemons"]) == 2
        assert terminate(local.process) == 0
    Pod(cluster, "Job", "reader", "node1").zeroctl("verify", "/checkpoints/demo/run/global_step2")


def test_the_images_context_has_what_the_build_reads():
    kept = re.findall("^!(.*)", (DEPLOY / "Dockerfile.dockerignore").read_text(), re.M)
    needed = re.findall(r"^COPY (?!--from|\. )(\S+)", DOCKERFILE, re.M)
    top = (CHECKOUT / "CMakeLists.txt").read_text().split("if(ZEROD_BUILD_TESTS)")[0]
    needed += [f"{name}/CMakeLists.txt" for name in re.findall(r"add_subdirectory\((.*)\)", top)]
    needed += re.findall(r"include\((.*/.*)\)", top)
    packaged = re.findall(
        r"(?<![\w/])(?:\.\.|systemd)/[\w/.]+", (DEPLOY / "CMakeLists.txt").read_text()
    )
    needed += [os.path.normpath(f"deploy/{path}") for path in [*packaged, "debian"]]
    assert [path for path in needed if not any(map(Path(path).is_relative_to, kept))] == []
    assert all((CHECKOUT / path).exists() for path in kept + needed)


def test_the_images_run_as_the_manifests_users(layouts):
    stages = dict(re.findall(r" AS (\w+)\n(.*?)(?=^FROM|\Z)", DOCKERFILE, re.M | re.S))
    assert list(stages)[-1] == "daemon"
    for stage, kind in {"daemon": "StatefulSet", "trainer": "Job"}.items():
        context = find(layouts["statefulset"], kind)["spec"]["template"]["spec"]["securityContext"]
        assert f"\nUSER {context['runAsUser']}:{context['runAsGroup']}\n" in stages[stage]
