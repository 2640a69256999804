"""Connect to, check and set up a scheduler that runs in another process."""

import sys
from typing import Any

from distributed import Client

from tevol.errors import ClusterError, InputError
from tevol.execution.credentials import find_local_security
from tevol.execution.plugins import ClusterSetup
from tevol.execution.tls_workaround import install_tls_workaround

_CONNECT_TIMEOUT_SECONDS = 10


def connect_client(address: str) -> Client:
    """Return a client of the Dask scheduler at `address`, or raise InputError.

    The TLS key is that of this user's local cluster at `address`, or else from Dask's config.
    """
    try:
        return Client(
            address,
            timeout=_CONNECT_TIMEOUT_SECONDS,
            security=find_local_security(address),
            set_as_default=False,
        )
    except (OSError, ValueError, AssertionError, TypeError, RuntimeError) as error:
        raise InputError(
            f"--scheduler {address}: cannot reach a Dask scheduler at this address "
            f"({type(error).__name__}: {error})."
        ) from None


def set_up_cluster(client: Client, *, restrict_http: bool) -> None:
    """Check the scheduler's Python version, then apply `ClusterSetup` where it is needed."""
    scheduler: Any = client.scheduler
    is_unencrypted = scheduler.address.startswith(("tcp://", "inproc://"))
    if not is_unencrypted:
        install_tls_workaround()
    versions = client.sync(scheduler.versions, packages=[])
    scheduler_python = ".".join(versions["packages"]["python"].split(".")[:2])
    driver_python = "{}.{}".format(*sys.version_info)
    if scheduler_python != driver_python:
        raise ClusterError(
            f"The scheduler has Python {scheduler_python}, and the driver has {driver_python}; "
            "Dask requires the same version in both."
        )
    if restrict_http or not is_unencrypted:
        client.register_plugin(ClusterSetup(restrict_http=restrict_http))
