"""Installs the Debian package into a directory, and starts its unit there as systemd would."""

import re
import secrets
import select
import shlex
import socket
import threading
from collections import defaultdict

import sandbox
from deployed import directory, output
from processes import eventually

UNIT = "usr/lib/systemd/system/zerod.service"
DROP_INS = "etc/systemd/system/zerod.service.d"


def dpkg(root, *arguments):
    """The libraries are this machine's, so their packages are not in `root`."""
    forced = "--force-script-chrootless", "--force-depends"
    return output("dpkg", f"--root={root}", f"--log={root}/dpkg.log", *forced, *arguments)


def install(package, root):
    (root / "var/lib/dpkg").mkdir(parents=True, exist_ok=True)
    dpkg(root, "--install", package)


def settings(*files):
    """Maps each key to all its values."""
    found = defaultdict(list)
    for file in files:
        for key, value in re.findall(r"^(\w+)=(.*)", file.read_text().replace("\\\n", " "), re.M):
            found[key].append(value)
    return found


def allowed_calls(filters):
    """For the values of SystemCallFilter=."""
    listing = output("systemd-analyze", "syscall-filter", "--no-pager")
    groups = {
        name: re.findall(r"^ +([@\w-]+)$", members, re.M)
        for name, members in re.findall(r"^(@\S+)\n((?: .*\n)+)", listing, re.M)
    }

    def expand(names):
        return {call for n in names for call in (expand(groups[n]) if n in groups else [n])}

    allowed = set()
    for line in filters:
        calls = expand(line.removeprefix("~").split())
        allowed = allowed - calls if line.startswith("~") else allowed | calls
    return allowed


def _listen(receiver, process, notifications):
    """All the time, since a full socket would drop what comes next."""
    with receiver:
        while True:
            has_ended = process.returncode is not None
            if select.select([receiver], [], [], 0.1)[0]:
                lines = receiver.recv(4096).decode().splitlines()
                notifications.append(dict(line.split("=", 1) for line in lines))
            elif has_ended:
                return


class Unit:
    """One host with the package, and a network namespace of its own."""

    def __init__(self, package, root, network, processes):
        self.root, self.network, self._processes = root, network, processes
        install(package, root)
        (user,) = self.settings["User"]
        self.uid = int(
            re.search(rf"^{user}:x:(\d+):\1:", (root / "etc/passwd").read_text(), re.M)[1]
        )

    @property
    def settings(self):
        return settings(self.root / UNIT, *sorted((self.root / DROP_INS).glob("*.conf")))

    def path(self, inside):
        return self.root / inside.lstrip("/")

    def configure(self, **variables):
        with self.path(*self.settings["EnvironmentFile"]).open("a") as file:
            file.writelines(f'{name}="{value}"\n' for name, value in variables.items())

    def start(self, tracer=(), watchdog_us=None):
        unit, name = self.settings, f"notify-{secrets.token_hex(4)}"
        notify = directory(self.path("/run/systemd")) / name
        receiver = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        receiver.bind(str(notify))
        notify.chmod(0o777)
        environ = {
            "NOTIFY_SOCKET": f"/run/systemd/{name}",
            "WATCHDOG_USEC": str(watchdog_us or int(*unit["WatchdogSec"]) * 10**6),
        }
        self.process = self._processes.start(
            [*tracer, *self._sandbox(), *self._command("ExecStart")], env=environ
        )
        self.notifications = []
        listening = receiver, self.process, self.notifications
        threading.Thread(target=_listen, args=listening, daemon=True).start()

    def reload(self):
        output(*self._sandbox(), *self._command("ExecReload", MAINPID=str(self.process.pid)))

    def await_notification(self, key, count=1):
        """Returns the last of those that have `key`."""

        def arrived():
            found = [each for each in self.notifications if key in each]
            assert self.process.poll() in (None, 0), "the daemon failed"
            return len(found) >= count and found[-1]

        return eventually(arrived)

    def _sandbox(self):
        unit = self.settings
        state, runtime = (
            "/var/lib/" + unit["StateDirectory"][0],
            "/run/" + unit["RuntimeDirectory"][0],
        )
        directory(self.path(state), self.uid, int(*unit["StateDirectoryMode"], 8))
        directory(self.path(runtime), self.uid)
        writable = state, runtime, *" ".join(unit["ReadWritePaths"]).split()
        mounts = {path: (self.path(path), False) for path in ("/etc/zerod", "/run/systemd")}
        mounts |= {path: (self.path(path), True) for path in writable}
        # This machine's /usr/bin has no place for the package's programs.
        mounts["/opt/zerod"] = self.path("/usr/bin"), False
        umask = int(*unit["UMask"], 8)
        return sandbox.prefix(uid=self.uid, mounts=mounts, network=self.network, umask=umask)

    def _command(self, key, **variables):
        unit = self.settings
        assignments = self.path(*unit["EnvironmentFile"]).read_text().replace("\\\n", "")
        for word in shlex.split("\n".join([*unit["Environment"], assignments]), comments=True):
            variables.update([word.split("=", 1)])
        command = []
        for word in shlex.split(*unit[key]):
            if re.fullmatch(r"\$\w+", word):
                command += variables.get(word[1:], "").split()
            else:
                command.append(re.sub(r"\$\{(\w+)\}", lambda found: variables[found[1]], word))
        return [re.sub("^/usr/bin/(?=zerod$)", "/opt/zerod/", command[0]), *command[1:]]
