"""Tokens and certificates for the tests, made by the `openssl` program."""

import secrets

from processes import run


def _openssl(*arguments):
    result = run("openssl", *arguments)
    assert result.returncode == 0, result.stderr


class Authority:
    def __init__(self, directory, name="ca"):
        self._directory, self._name = directory, name
        self.cert, self._key = self._make(name)

    def issue(self, name, names="IP:127.0.0.1", days=30):
        """Returns the certificate's path and the key's. It replaces any of the same name."""
        return self._make(
            f"{self._name}-{name}",
            *("-CA", self.cert, "-CAkey", self._key, "-days", str(days)),
            *("-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"),
        )

    def _make(self, name, *more):
        cert, key = self._directory / f"{name}.crt", self._directory / f"{name}.key"
        curve = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"
        _openssl(
            "req", "-x509", *curve, "-subj", f"/CN={name}", "-out", cert, "-keyout", key, *more
        )
        return cert, key


def loopback_tls(directory):
    """Returns a daemon's flags, and the CA by which its clients know it."""
    authority = Authority(directory)
    cert, key = authority.issue("daemon")
    return ("--tls-cert", cert, "--tls-key", key), str(authority.cert)


class Tokens:
    """`file` is the daemons'. `of` has each holder's own file; "root" and "ops" are admins."""

    def __init__(self, directory):
        self.values = {name: secrets.token_hex(16) for name in ("root", "ops", "ann", "bob", "eve")}
        self.of = {name: directory / f"{name}.token" for name in self.values}
        self.file = directory / "tokens"
        for path in (self.file, *self.of.values()):
            path.touch(mode=0o600)
        for name, path in self.of.items():
            path.write_text(self.values[name] + "\n")
        self.list("root", "ops", "ann", "bob")

    def list(self, *names, admins=("ops",)):
        lines = (f"{self.values[name]} {name}{' admin' * (name in admins)}\n" for name in names)
        self.file.write_text("".join(lines))
