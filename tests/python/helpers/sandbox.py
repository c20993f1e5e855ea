"""What systemd and container engines do to a process: a root of its own, and another user.

As a program it takes the arguments of `enter` in JSON and then a command, which it becomes.
"""

import ctypes
import json
import os
import sys

_LIBC = ctypes.CDLL(None, use_errno=True)
_NEW_MOUNTS, _NEW_NETWORK = 0x20000, 0x40000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18
_NO_NEW_PRIVILEGES = 38
_SYSTEM = "/bin", "/lib", "/lib64", "/usr", "/etc/ld.so.cache", "/dev", "/proc", "/sys"
_STAGE = "/mnt"


def _check(result, subject):
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), subject)


def _mount(source, target, flags, kind=None):
    _check(_LIBC.mount(source.encode(), target.encode(), kind, flags, None), target)


def enter(uid, mounts, groups=(), network=None, umask=0o022):
    """`mounts` maps each path to (its source, whether it is writable). Nothing else is writable."""
    if network is not None:
        with open(f"/run/netns/{network}") as namespace:
            _check(_LIBC.setns(namespace.fileno(), _NEW_NETWORK), network)
    _check(_LIBC.unshare(_NEW_MOUNTS), "unshare")
    _mount("none", "/", _RECURSIVE | _PRIVATE)
    mounts = {path: (path, False) for path in _SYSTEM if os.path.exists(path)} | mounts
    # Opened first, since a source may lie under the stage.
    sources = {path: os.open(source, os.O_PATH) for path, (source, _) in mounts.items()}
    _mount("none", _STAGE, 0, b"tmpfs")
    os.umask(0o022)
    for path, (_, is_writable) in sorted(mounts.items()):
        source, target = f"/proc/self/fd/{sources[path]}", _STAGE + path
        if not os.path.exists(target):
            os.makedirs(os.path.dirname(target), exist_ok=True)
            os.mkdir(target) if os.path.isdir(source) else os.mknod(target)
        _mount(source, target, _BIND | _RECURSIVE)
        _mount("none", target, _BIND | _REMOUNT | (0 if is_writable else _READ_ONLY))
        os.close(sources[path])
    _mount("none", _STAGE, _BIND | _REMOUNT | _READ_ONLY)
    os.chroot(_STAGE)
    os.chdir("/")
    os.umask(umask)
    _check(_LIBC.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0), "prctl")
    os.setgroups(groups)
    os.setgid(uid)
    os.setuid(uid)


def prefix(**arguments):
    """For a command line."""
    return [sys.executable, "-IS", __file__, json.dumps(arguments, default=str)]


def confine(_, environ, mounts, **arguments):
    """For a trainer that has opened no socket yet. It keeps Python and the checkout."""
    checkout = os.path.abspath(os.path.join(__file__, "../../../.."))
    python = {path: (path, False) for path in (sys.prefix, sys.base_prefix, checkout)}
    os.environ.update(environ)
    enter(mounts=python | mounts, **arguments)


if __name__ == "__main__":
    enter(**json.loads(sys.argv[1]))
    os.execv("/usr/bin/env", ["env", *sys.argv[2:]])  # execvp would import, and Python is gone.
