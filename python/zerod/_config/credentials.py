"""Where tokens and certificates come from."""

from collections.abc import Mapping
from typing import NamedTuple

from zerod import _native


class CredentialFiles(NamedTuple):
    """The fields are named as the keys in "zerod". Any may be empty; the last two are no files."""

    token_file: str = ""
    tls_ca: str = ""
    tls_cert: str = ""
    tls_key: str = ""
    tls_name: str = ""
    daemon_user: str = ""

    def read(self) -> _native.Credentials:
        return _native.read_credentials(*self)

    def as_environment(self) -> dict[str, str]:
        return dict(zip(VARIABLES, self, strict=True))

    def filled_from(self, environ: Mapping[str, str]) -> "CredentialFiles":
        pairs = self.as_environment().items()
        return CredentialFiles(*(own or environ.get(name, "") for name, own in pairs))


VARIABLES = {f"ZEROD_{name.upper()}": f"zerod.{name}" for name in CredentialFiles._fields}


def generate_secrets(with_tls: bool) -> list[str]:
    """Returns new secrets for one launch, as the arguments of `_native.Credentials`."""
    made = _native.generate_credentials()
    tls = [made.tls_ca, made.tls_cert, made.tls_key, made.tls_name]
    return [made.token, *(text if with_tls else "" for text in tls)]
