"""Two hosts, as network namespaces with one link for daemons and another for teams."""

import ctypes
import json
import os
import secrets

from processes import run

_CLONE_NEWNET = 0x40000000


def _ip(*arguments):
    result = run("ip", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def can_make_hosts():
    return run("unshare", "--net", "true").returncode == 0


class Hosts:
    def __init__(self):
        self.names = [f"zerod-{secrets.token_hex(4)}" for _ in range(2)]

    def connect(self):
        for name in self.names:
            _ip("netns", "add", name)
            _ip("-n", name, "link", "set", "lo", "up")
        first, second = self.names
        for network, link in enumerate(("daemons", "team")):
            _ip("-n", first, "link", "add", link, "type", "veth", "peer", link, "netns", second)
            for host, name in enumerate(self.names):
                _ip("-n", name, "address", "add", f"10.{network}.0.{host + 1}/24", "dev", link)
                _ip("-n", name, "link", "set", link, "up")

    def address(self, host):
        return f"10.0.0.{host + 1}"

    def prefix(self, host):
        return ["ip", "netns", "exec", self.names[host]]

    def crossed_bytes(self, link):
        counts = json.loads(_ip("-n", self.names[0], "-j", "-s", "link", "show", link))[0][
            "stats64"
        ]
        return counts["rx"]["bytes"] + counts["tx"]["bytes"]

    def partition(self, is_cut=True):
        """Packets between the hosts vanish, and neither is told."""
        for name in self.names:
            rule = ["add", "dev", "daemons", "root", "pfifo", "limit", "0"]
            rule = rule if is_cut else ["delete", "dev", "daemons", "root"]
            result = run("tc", "-n", name, "qdisc", *rule)
            assert result.returncode == 0, result.stderr

    def remove(self):
        for name in self.names:
            run("ip", "netns", "delete", name)


def enter(_, name):
    """For a trainer that has opened no socket yet."""
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET) == 0


def move_to(state, names, address):
    """Ranks 0 and 1 of a launch go to the first host."""
    enter(state, names[state.rank // 2])
    del os.environ["TORCHELASTIC_USE_AGENT_STORE"]
    os.environ |= {"MASTER_ADDR": address, "GLOO_SOCKET_IFNAME": "team"}
