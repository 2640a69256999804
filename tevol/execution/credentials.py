"""Create and find temporary TLS credentials.

A scheduler or a worker runs any code that a peer with these credentials sends.
"""

import os
import re
import stat
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Security

_LOOPBACK_ADDRESS_PATTERN = re.compile(r"tls://127\.0\.0\.1:(\d+)")
SCRATCH_PREFIX = "tevol-cluster-"


def generate_credentials() -> tuple[str, str]:
    """Return a self-signed certificate and its private key, both as PEM.

    `Security.temporary` is slower, as it uses RSA, and allows for no clock skew between nodes.
    """
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "tevol")])
    now = datetime.now(UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=365),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem).decode(), key_pem.decode()


def create_security(certificate: str, key: str) -> Security:
    """Return Dask TLS settings that use `certificate` and `key` for every role and as the CA.

    Each argument is PEM text or the path of a PEM file.
    """
    options: dict[str, Any] = {}
    for role in ("client", "scheduler", "worker"):
        options |= {f"tls_{role}_cert": certificate, f"tls_{role}_key": key}
    return Security(require_encryption=True, tls_ca_file=certificate, **options)


def write_private_file(path: Path, text: str) -> None:
    """Write `text` to the new file `path`, with mode 0600 so that only its owner can read it."""
    path.touch(mode=0o600, exist_ok=False)
    path.write_text(text)


def get_key_file_name(address: str) -> str | None:
    """Return the key file name PORT.pem for tls://127.0.0.1:PORT; None for another `address`."""
    match = _LOOPBACK_ADDRESS_PATTERN.fullmatch(address)
    return f"{match[1]}.pem" if match else None


def find_local_security(address: str) -> Security | None:
    """Load the credentials of this user's local cluster at `address`, if there is one."""
    file_name = get_key_file_name(address)
    if file_name is None:
        return None
    candidates = Path(tempfile.gettempdir()).glob(f"{SCRATCH_PREFIX}*/{file_name}")
    key_files = [path for path in candidates if _is_private_directory(path.parent)]
    if not key_files:
        return None
    key_file = str(max(key_files, key=os.path.getmtime))  # a killed driver leaves a stale one
    return create_security(key_file, key_file)


def _is_private_directory(path: Path) -> bool:
    """Return whether `path` is a directory that only the current user can access.

    Another user's key must not be trusted, because a scheduler can run code in its clients.
    """
    if os.name != "posix":  # the temporary directory belongs to one user
        return True
    status = path.lstat()
    return status.st_uid == os.getuid() and status.st_mode == stat.S_IFDIR | 0o700
