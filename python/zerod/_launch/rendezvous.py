"""How the ranks of a launch agree on their daemons, and start private ones if there are none.

A launch's engines share its private daemons, so that a reference model or a GAN's second network
costs no second CUDA context and no second memory budget.
"""

import json
import os
import secrets
import socket
from dataclasses import asdict, dataclass, field, replace

import torch.distributed as dist

from zerod import _native
from zerod._base.device import Accelerator
from zerod._base.logs import log
from zerod._config import Config
from zerod._config.credentials import CredentialFiles, generate_secrets
from zerod._launch.envelope import Recipient, encrypt_for
from zerod._launch.private_daemon import DaemonResources, PrivateDaemon, host_and_port
from zerod._launch.ranks import Launch, route_to
from zerod.errors import ConfigError, Unavailable


@dataclass(frozen=True)
class LaunchInfo:
    """What rank 0 tells the others. It has no secret, since anyone may read the store."""

    launch: str
    host: str
    gpus: list[str]  # The UUIDs of all ranks', where they are known.
    shares_a_gpu: bool  # If two ranks do, NCCL cannot connect them.
    # Each host's first rank, as text, and that host's GPUs: their PCI addresses, by UUID.
    hosts: dict[str, dict[str, str]]
    private_address: str = ""
    # These two are for a launch on one host, whose ranks read the token from the daemon.
    private_pid: int = 0
    token_file: str = ""
    error: str = ""


@dataclass
class _DaemonUse:
    """This process's use of one set of private daemons."""

    launch_info: LaunchInfo  # That of the first engine which used them.
    resources: DaemonResources
    daemon: PrivateDaemon | None = None  # The daemon that this rank has started, if any.
    engines: int = 0
    secret_texts: list[str] = field(default_factory=list, repr=False)  # Rank 0 makes them.

    def serves(self, wanted: DaemonResources, hosts: dict[str, dict[str, str]]) -> bool:
        own = self.launch_info.hosts
        return (
            self.daemon is not None
            and self.daemon.returncode is None
            and self.resources.serves(wanted)
            and own.keys() == hosts.keys()
            and (not wanted.uses_gpus or all(hosts[k].keys() <= own[k].keys() for k in hosts))
        )


# The private daemons that an open engine of this process uses, by their address.
_uses: dict[str, _DaemonUse] = {}
os.register_at_fork(after_in_child=_uses.clear)


class Rendezvous:
    def __init__(self, config: Config, launch: Launch) -> None:
        self._config = config
        self._launch = launch
        self._use: _DaemonUse | None = None

    def join(
        self, accelerator: Accelerator | None, may_use_gpus: bool
    ) -> tuple[LaunchInfo, _native.Credentials]:
        """Agrees on the daemons. All ranks call it. `may_use_gpus` is whether the job needs any."""
        own = self._collect_hosts(accelerator)
        if self._config.address is not None:
            return self._broadcast(own), self._config.credential_files.read()
        if self._launch.rank == 0 or not self._launch.has_store:
            try:
                own = self._find_coordinator(own, may_use_gpus)
            except Unavailable as error:
                self._broadcast(replace(own, error=str(error)))
                raise
        launch_info = self._broadcast(own)
        if launch_info.error:
            raise Unavailable(f"on rank 0: {launch_info.error}")
        use = self._use or self._start_using(launch_info)
        if len(launch_info.hosts) > 1:
            use.secret_texts = self._broadcast_secret(use.secret_texts)
            self._join_hosts(launch_info, use)
            return launch_info, _native.Credentials(*use.secret_texts)
        if launch_info.host != own.host:
            raise ConfigError(
                "this launch spans several hosts, and rank 0 cannot know it: set LOCAL_WORLD_SIZE, "
                "or start torch.distributed first"
            )
        try:
            return launch_info, CredentialFiles(launch_info.token_file).read()
        except ConfigError as error:
            raise Unavailable(
                f"the private daemon has ended, or is another user's: {error}"
            ) from None

    def leave(self) -> bool:
        """Returns whether this was the process's last engine on its private daemons."""
        use, self._use = self._use, None
        if use is None:
            return False
        use.engines -= 1
        if use.engines > 0:
            return False
        _uses.pop(use.launch_info.private_address, None)
        if use.daemon is not None:
            use.daemon.release()
        return True

    def _start_using(self, launch_info: LaunchInfo) -> _DaemonUse:
        new = _DaemonUse(launch_info, DaemonResources.of(self._config))
        self._use = _uses.setdefault(launch_info.private_address, new)
        self._use.engines += 1
        return self._use

    def _collect_hosts(self, gpu: Accelerator | None) -> LaunchInfo:
        """Tells rank 0 every rank's host and GPU. It waits for the others only if it needs them."""
        own = [gpu.nccl_identity, gpu.uuid, gpu.pci_address] if gpu else ["", "", ""]
        launch, rows = self._launch, [[self._launch.host, *own]]
        may_span = self._config.address is None and (launch.spans_hosts or dist.is_initialized())
        if launch.has_store and (gpu is not None or may_span):
            whom = "on a GPU" if gpu is not None else "without an address"
            texts = launch.collect(json.dumps(rows[0]), whom, self._config.step_timeout_s)
            rows = [json.loads(text) for text in texts]
        firsts: dict[str, str] = {}
        hosts: dict[str, dict[str, str]] = {}
        for rank, (host, _, uuid, pci_address) in enumerate(rows):
            of_host = hosts.setdefault(firsts.setdefault(host, str(rank)), {})
            of_host |= {uuid: pci_address} if uuid else {}
        known = [identity for _, identity, _, _ in rows if identity]
        gpus = list(dict.fromkeys(uuid for _, _, uuid, _ in rows if uuid))
        shares_a_gpu = len(set(known)) < len(known)
        return LaunchInfo(secrets.token_hex(16), socket.gethostname(), gpus, shares_a_gpu, hosts)

    def _broadcast(self, launch_info: LaunchInfo) -> LaunchInfo:
        if not self._launch.has_store:
            return launch_info
        text = json.dumps(asdict(launch_info))
        return LaunchInfo(**json.loads(self._launch.broadcast(text, self._config.step_timeout_s)))

    def _broadcast_secret(self, secret_texts: list[str]) -> list[str]:
        """Returns rank 0's `secret_texts`, which it encrypts for each rank."""
        launch, timeout_s, recipient = self._launch, self._config.step_timeout_s, Recipient()
        certificates = launch.collect(recipient.certificate, "which has been invited", timeout_s)
        envelopes = [encrypt_for(each, json.dumps(secret_texts)) for each in certificates]
        texts: list[str] = json.loads(recipient.decrypt(launch.scatter(envelopes, timeout_s)))
        return texts

    def _find_coordinator(self, own: LaunchInfo, may_use_gpus: bool) -> LaunchInfo:
        """Reuses a running private daemon if it has what this engine needs, or else starts one."""
        resources = DaemonResources.of(self._config)
        wanted = replace(resources, uses_gpus=resources.uses_gpus and may_use_gpus)
        for use in list(_uses.values()):
            if use.serves(wanted, own.hosts):
                first = self._start_using(use.launch_info).launch_info
                return replace(
                    first, launch=own.launch, gpus=own.gpus, shares_a_gpu=own.shares_a_gpu
                )
        texts = generate_secrets(with_tls=len(own.hosts) > 1)
        daemon, launch_info = self._start_coordinator(own, resources, texts)
        use = self._start_using(launch_info)
        use.daemon, use.secret_texts = daemon, texts
        return launch_info

    def _start_coordinator(
        self, own: LaunchInfo, resources: DaemonResources, texts: list[str]
    ) -> tuple[PrivateDaemon, LaunchInfo]:
        if len(own.hosts) == 1:
            made = PrivateDaemon(resources, own.hosts["0"], texts)
            return made, replace(
                own,
                private_address=made.address,
                private_pid=made.pid,
                token_file=made.files.token_file,
            )
        # On all interfaces, since a host often takes its own name for a loopback address.
        made = PrivateDaemon(resources, own.hosts["0"], texts, "0.0.0.0")
        log.info("to watch this launch: %s", made.status_command)
        name = self._launch.environ.get("MASTER_ADDR") or own.host
        address = host_and_port(name, made.address.rpartition(":")[2])
        return made, replace(own, private_address=address)

    def _join_hosts(self, launch_info: LaunchInfo, use: _DaemonUse) -> None:
        """Returns once every host's daemon has joined, so that the job is spread over them all."""
        launch, address, failure = self._launch, launch_info.private_address, ""
        gpus = launch_info.hosts.get(str(launch.rank))
        if gpus is not None and (use.daemon is None or use.daemon.returncode is not None):
            try:
                name, _, port = address.rpartition(":")
                host, _ = route_to(name.strip("[]"), int(port))
                use.daemon = PrivateDaemon(use.resources, gpus, use.secret_texts, host, address)
            except (OSError, Unavailable) as error:
                failure = f"on rank {launch.rank}, whose daemon is to join {address}: {error}"
        timeout_s = self._config.step_timeout_s
        failures = launch.collect(failure, "which has been invited", timeout_s)
        if first := launch.broadcast(next(filter(None, failures), ""), timeout_s):
            raise Unavailable(first)
