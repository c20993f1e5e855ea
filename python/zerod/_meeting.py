"""How the ranks of a launch agree on their daemons, and start private ones if there are none."""

import json
import secrets
import socket
from dataclasses import asdict, dataclass, field, replace

import torch.distributed as dist

from zerod import _native
from zerod._config import Config
from zerod._credentials import CredentialFiles, generate_secrets
from zerod._launch import Launch, route_to
from zerod._logging import log
from zerod._private_daemon import PrivateDaemon, host_and_port
from zerod.errors import ConfigError, Unavailable


@dataclass(frozen=True)
class Invitation:
    """What rank 0 tells the others."""

    launch: str
    host: str
    gpus: list[str]  # The UUIDs of all ranks', where they are known.
    shares_a_gpu: bool  # So that NCCL cannot connect all ranks.
    # Each host's first rank, as text, and that host's GPUs.
    hosts: dict[str, list[str]]
    private_address: str = ""
    # On one host the token stays out of the store, which anyone may read.
    private_pid: int = 0
    token_file: str = ""
    secret_texts: list[str] = field(default_factory=list, repr=False)
    error: str = ""


class Meeting:
    def __init__(self, config: Config, launch: Launch) -> None:
        self.daemon: PrivateDaemon | None = None  # One that this rank has started.
        self._config = config
        self._launch = launch

    def hold(self, gpu: str | None) -> tuple[Invitation, _native.Credentials]:
        """All ranks call it. `gpu` is the rank's identity for NCCL, or None on a CPU."""
        own = self._survey(gpu)
        if self._config.address is not None:
            return self._share(own), self._config.credential_files.read()
        if self._launch.rank == 0 or not self._launch.has_store:
            try:
                own = self._start_coordinator(own)
            except Unavailable as error:
                self._share(replace(own, error=str(error)))
                raise
        invitation = self._share(own)
        if invitation.error:
            raise Unavailable(f"on rank 0: {invitation.error}")
        if invitation.secret_texts:
            self._join_hosts(invitation)
            return invitation, _native.Credentials(*invitation.secret_texts)
        if invitation.host != own.host:
            raise ConfigError(
                "this launch spans several hosts, and rank 0 cannot know it: set LOCAL_WORLD_SIZE, "
                "or start torch.distributed first"
            )
        try:
            return invitation, CredentialFiles(invitation.token_file).read()
        except ConfigError as error:
            raise Unavailable(
                f"the private daemon has ended, or is another user's: {error}"
            ) from None

    def _survey(self, gpu: str | None) -> Invitation:
        """Only rank 0 learns of the others. It waits for them only if it has to."""
        launch, rows = self._launch, [[self._launch.host, gpu or ""]]
        may_span = self._config.address is None and (launch.spans_hosts or dist.is_initialized())
        if launch.has_store and (gpu is not None or may_span):
            whom = "on a GPU" if gpu is not None else "without an address"
            texts = launch.collect(json.dumps(rows[0]), whom, self._config.step_timeout_s)
            rows = [json.loads(text) for text in texts]
        firsts: dict[str, str] = {}
        hosts: dict[str, list[str]] = {}
        for rank, (host, identity) in enumerate(rows):
            uuids = hosts.setdefault(firsts.setdefault(host, str(rank)), [])
            uuids += set(identity.split()[:1]) - set(uuids)
        known = [identity for _, identity in rows if identity]
        gpus = list(dict.fromkeys(identity.split()[0] for identity in known))
        shares_a_gpu = len(set(known)) < len(known)
        return Invitation(secrets.token_hex(16), socket.gethostname(), gpus, shares_a_gpu, hosts)

    def _share(self, invitation: Invitation) -> Invitation:
        if not self._launch.has_store:
            return invitation
        text = json.dumps(asdict(invitation))
        return Invitation(**json.loads(self._launch.broadcast(text, self._config.step_timeout_s)))

    def _start_coordinator(self, own: Invitation) -> Invitation:
        if len(own.hosts) == 1:
            self.daemon = made = PrivateDaemon(
                self._config, own.gpus, generate_secrets(with_tls=False)
            )
            return replace(
                own,
                private_address=made.address,
                private_pid=made.pid,
                token_file=made.files.token_file,
            )
        # On all interfaces, since a host often takes its own name for a loopback address.
        texts = generate_secrets(with_tls=True)
        self.daemon = PrivateDaemon(self._config, own.hosts["0"], texts, "0.0.0.0")
        log.info("to watch this launch: %s", self.daemon.status_command)
        name = self._launch.environ.get("MASTER_ADDR") or own.host
        address = host_and_port(name, self.daemon.address.rpartition(":")[2])
        return replace(own, private_address=address, secret_texts=texts)

    def _join_hosts(self, invitation: Invitation) -> None:
        """Returns once every host's daemon has joined, so that the job is spread over them all."""
        launch, address, failure = self._launch, invitation.private_address, ""
        if launch.rank > 0 and (gpus := invitation.hosts.get(str(launch.rank))) is not None:
            try:
                name, _, port = address.rpartition(":")
                host, _ = route_to(name.strip("[]"), int(port))
                self.daemon = PrivateDaemon(
                    self._config, gpus, invitation.secret_texts, host, address
                )
            except (OSError, Unavailable) as error:
                failure = f"on rank {launch.rank}, whose daemon is to join {address}: {error}"
        timeout_s = self._config.step_timeout_s
        failures = launch.collect(failure, "which has been invited", timeout_s)
        if first := launch.broadcast(next(filter(None, failures), ""), timeout_s):
            raise Unavailable(first)
