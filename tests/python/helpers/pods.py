"""A real API server, and a stand-in for the kubelet that runs its pods in namespaces."""

import base64
import json
import os
import re
import secrets
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPSConnection

import yaml

import hosts
import sandbox
from deployed import directory, output, tool
from metrics import get
from pki import Authority
from processes import BIN, TIMEOUT_S, eventually, free_ports, run


def build(kustomization):
    return list(yaml.safe_load_all(output(tool("kustomize"), "build", kustomization)))


def find(objects, kind, of_etcd=False):
    (found,) = (
        each
        for each in objects
        if each["kind"] == kind and (each["metadata"]["name"] == "etcd") == of_etcd
    )
    return found


class ApiServer:
    def __init__(self, path, processes):
        self._port, client, peer = free_ports(3)
        self._token, authority = secrets.token_hex(16), Authority(path)
        self._tls = ssl.create_default_context(cafile=authority.cert)
        self._tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        cert, key = authority.issue("server")
        (path / "tokens").write_text(f"{self._token},admin,admin,system:masters\n")
        etcd = f"http://127.0.0.1:{client}"
        commands = [
            [
                tool("etcd"),
                f"--data-dir={path}/etcd",
                f"--listen-client-urls={etcd}",
                f"--advertise-client-urls={etcd}",
                f"--listen-peer-urls=http://127.0.0.1:{peer}",
            ],
            [
                tool("kube-apiserver"),
                f"--etcd-servers={etcd}",
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                f"--secure-port={self._port}",
                f"--tls-cert-file={cert}",
                f"--tls-private-key-file={key}",
                f"--token-auth-file={path}/tokens",
                "--authorization-mode=RBAC",
                "--service-account-issuer=https://127.0.0.1",
                f"--service-account-key-file={cert}",
                f"--service-account-signing-key-file={key}",
                "--service-cluster-ip-range=10.96.0.0/24",
                # No controller runs, to make a namespace's account.
                "--disable-admission-plugins=ServiceAccount",
            ],
        ]
        with (path / "log").open("w") as log:
            self._started = [processes.start(c, stdout=log, stderr=log) for c in commands]
        self._log = path / "log"
        eventually(self._is_ready)

    def create(self, item, namespace=None, is_dry=True):
        """Returns the HTTP status, and the refusal or the warnings."""
        version, kind = item["apiVersion"], item["kind"].lower()
        path = f"/apis/{version}" if "/" in version else f"/api/{version}"
        if namespace is not None:
            path += f"/namespaces/{namespace}"
            item = item | {"metadata": item["metadata"] | {"namespace": namespace}}
        path += "/" + re.sub("y$", "ie", kind) + "e" * kind.endswith("s") + "s"
        path += "?fieldValidation=Strict" + "&dryRun=All" * is_dry
        status, warnings, body = self._request("POST", path, json.dumps(item))
        return status, json.loads(body).get("message", warnings)

    def _is_ready(self):
        assert all(each.poll() is None for each in self._started), self._log.read_text()
        with suppress(OSError):
            return self._request("GET", "/readyz")[0] == 200

    def _request(self, method, path, body=None):
        connection = HTTPSConnection("127.0.0.1", self._port, timeout=TIMEOUT_S, context=self._tls)
        headers = {"Authorization": f"Bearer {self._token}", "Content-Type": "application/json"}
        try:
            connection.request(method, path, body, headers)
            reply = connection.getresponse()
            return reply.status, reply.getheader("Warning", ""), reply.read()
        finally:
            connection.close()


class Cluster:
    """Each pod has a network namespace on one bridge, and a hosts file in place of DNS."""

    def __init__(self, path, objects, processes):
        self.path, self.objects, self.processes = path, objects, processes
        self._namespaces, self._records = [], {}
        self.hosts = path / "hosts"
        self.hosts.touch()
        (path / "nsswitch.conf").write_text("hosts: files\n")

    def __enter__(self):
        self._switch = self._add_namespace()
        output("ip", "-n", self._switch, "link", "add", "name", "switch", "up", "type", "bridge")
        return self

    def __exit__(self, *_):
        for name in self._namespaces:
            run("ip", "netns", "delete", name)

    def connect(self):
        """Returns a new namespace and its address."""
        name, number = self._add_namespace(), len(self._namespaces)
        address, port = f"10.244.0.{number}", f"port{number}"
        pair = "type", "veth", "peer", "name", "eth0", "netns", name
        output(
            "ip", "-n", self._switch, "link", "add", "name", port, "up", "master", "switch", *pair
        )
        steps = f"address add {address}/24 dev eth0\nlink set eth0 up\nlink set lo up\n"
        output("ip", "-n", name, "-batch", "-", input=steps)
        return name, address

    def publish(self, name, address):
        self._records[name] = address
        with self.hosts.open("r+") as file:  # In place and never empty, since pods read it.
            file.writelines(f"{ip:15} {host}\n" for host, ip in self._records.items())

    def _add_namespace(self):
        self._namespaces.append(f"zerod-{secrets.token_hex(4)}")
        output("ip", "netns", "add", self._namespaces[-1])
        return self._namespaces[-1]


class Pod:
    """Of the cluster's one workload of that `kind`. Volumes outlast it, as they would."""

    def __init__(self, cluster, kind, name, node):
        self._cluster, self._name, self._node = cluster, name, node
        of_etcd = name.startswith("etcd")
        workload = find(cluster.objects, kind, of_etcd)
        self._spec = workload["spec"]["template"]["spec"]
        (self.container,) = self._spec["containers"]
        self.network, self.address = cluster.connect()
        namespace = workload["metadata"]["namespace"]
        if service := workload["spec"].get("serviceName"):
            assert service == find(cluster.objects, "Service", of_etcd)["metadata"]["name"]
            cluster.publish(f"{name}.{service}.{namespace}.svc", self.address)
        fields = {
            "metadata.name": name,
            "metadata.namespace": namespace,
            "status.podIP": self.address,
        }
        self.environ = {
            each["name"]: each.get("value") or fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
            for each in self.container["env"]
        }
        self.arguments = [
            re.sub(r"\$\((\w+)\)", lambda found: self.environ[found[1]], argument)
            for argument in self.container["args"]
        ]
        claims = workload["spec"].get("volumeClaimTemplates", [])
        self._volumes = {each["name"]: self._make_volume(each) for each in self._spec["volumes"]}
        self._volumes |= {c["metadata"]["name"]: self._make_volume(c["metadata"]) for c in claims}

    def sandbox(self, container=None):
        container = container or self.container
        context = self._spec["securityContext"] | container["securityContext"]
        mounts = {
            each["mountPath"]: (self._volumes[each["name"]], not each.get("readOnly"))
            for each in container["volumeMounts"]
        }
        mounts |= {f"/etc/{n}": (self._cluster.path / n, False) for n in ("hosts", "nsswitch.conf")}
        mounts |= {f"/image/{name}": (BIN / name, False) for name in ("zerod", "zeroctl")}
        mounts["/image/etcd"] = tool("etcd"), False
        uid, groups = context["runAsUser"], [context["fsGroup"]]
        return {"uid": uid, "groups": groups, "mounts": mounts, "network": self.network}

    def start_daemon(self):
        for container in self._spec.get("initContainers", []):
            output(*sandbox.prefix(**self.sandbox(container)), *container["command"])
        (program,) = self.container.get("command", ["zerod"])
        command = [*sandbox.prefix(**self.sandbox()), f"/image/{program}", *self.arguments]
        self.process = self._cluster.processes.start(
            command, env=self.environ, stdout=subprocess.DEVNULL
        )
        return self

    def zeroctl(self, *arguments):
        """As by `kubectl exec`."""
        prefix = sandbox.prefix(**self.sandbox())
        return output(*prefix, "/image/zeroctl", *arguments, env=self.environ)

    def visit(self, port, function, *arguments):
        """Returns `function(address, *arguments)`, called in the pod's network."""
        (number,) = (p["containerPort"] for p in self.container["ports"] if p["name"] == port)
        with ThreadPoolExecutor(
            1, initializer=hosts.enter, initargs=(None, self.network)
        ) as thread:
            return thread.submit(function, f"{self.address}:{number}", *arguments).result()

    def passes(self, probe):
        assert self.process.poll() is None
        request = self.container[probe]["httpGet"]
        with suppress(OSError):
            return self.visit(request["port"], get, request["path"])[0] == 200

    def _make_volume(self, volume):
        top, group = self._cluster.path, self._spec["securityContext"]["fsGroup"]
        if "hostPath" in volume:
            path = top / self._node / volume["hostPath"]["path"].lstrip("/")
            return path if path.exists() else directory(path)
        claim = volume.get("persistentVolumeClaim", {})
        path = top / claim.get("claimName", f"{volume['name']}-{self._name}")
        if claim.get("readOnly"):
            return path
        directory(path, mode=0o2775)
        os.chown(path, 0, group)
        if (source := volume.get("secret")) and not (path / "..data").exists():
            (secret,) = (
                each
                for each in self._cluster.objects
                if (each["kind"], each["metadata"]["name"]) == ("Secret", source["secretName"])
            )
            (path / "..data").mkdir()
            for key, value in secret["data"].items():
                (path / "..data" / key).write_bytes(base64.b64decode(value))
                (path / "..data" / key).chmod(source["defaultMode"])
                (path / key).symlink_to(f"..data/{key}")
        return path
