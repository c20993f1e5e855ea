"""How a secret passes through a store that anyone can read.

The recipient puts the certificate of a new key into the store, and the sender answers with an
envelope that only this key opens. Neither learns who the other is.
"""

from zerod import _native
from zerod.errors import ConfigError, Unavailable


class Recipient:
    """Receives secrets. Its private key never leaves this process."""

    def __init__(self) -> None:
        self._credentials = _native.generate_credentials()
        self.certificate = self._credentials.tls_cert

    def decrypt(self, envelope: str) -> str:
        try:
            return _native.decrypt_as(self._credentials, envelope)
        except ConfigError as error:
            raise _interference(error) from None


def encrypt_for(certificate: str, secret: str) -> str:
    try:
        return _native.encrypt_for(certificate, secret)
    except ConfigError as error:
        raise _interference(error) from None


def _interference(error: ConfigError) -> Unavailable:
    return Unavailable(
        f"cannot pass on the launch's secrets: {error}; something else writes to the launch's store"
    )
