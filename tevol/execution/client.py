"""Open the executor of a run: local workers, an existing scheduler, or a newly launched cluster."""

import contextlib
import getpass
import importlib
import os
import socket
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType
from urllib.parse import urlsplit

from distributed import Client

import tevol
from tevol.errors import ClusterError, InputError
from tevol.execution import local
from tevol.execution.config import ClusterConfig
from tevol.execution.local_pool import LocalPool
from tevol.execution.monitoring import relay_worker_messages
from tevol.execution.process_state import preserve_sigint_handler
from tevol.execution.remote import connect_client, set_up_cluster
from tevol.sampling import SAMPLER_VERSION

_REMOTE_SESSION_VARIABLES = {"SSH_CONNECTION", "SLURM_JOB_ID", "PBS_JOBID"}


def format_version() -> str:
    """Return the versions of tevol and of its sampler, which must match in every process."""
    return f"{tevol.__version__} (sampler {SAMPLER_VERSION})"


@dataclass(frozen=True)
class ClientSource:
    """The user's choice of executor. At most one field is set; the default is a `LocalPool`."""

    worker_count: int | None = None
    client: Client | str | None = None  # a string is a scheduler's address
    cluster_config: ClusterConfig | None = None

    @classmethod
    def from_options(
        cls,
        worker_count: int | None,
        client: Client | str | None,
        cluster_path: str | os.PathLike[str] | None,
    ) -> ClientSource:
        """Validate the three mutually exclusive options, and read the cluster file, if any."""
        if sum(option is not None for option in (worker_count, client, cluster_path)) > 1:
            options = {
                "workers": worker_count,
                "client (--scheduler)": client,
                "cluster": cluster_path,
            }
            option_names = " and ".join(name for name in options if options[name] is not None)
            raise InputError(
                f"workers, client and cluster are mutually exclusive, got {option_names}."
            )
        if worker_count is not None:
            local.validate_worker_count(worker_count)
        config = None if cluster_path is None else ClusterConfig.from_toml(cluster_path)
        if config is not None:
            _import_launcher(config).validate_config(config)
        return cls(worker_count, client, config)

    @contextlib.contextmanager
    def open_client(self, task_count: int) -> Iterator[Client | LocalPool]:
        """Yield the selected executor: a Dask client, or by default a `LocalPool`.

        A launched cluster or a pool starts no more workers than `task_count` tasks can use.
        """
        with contextlib.ExitStack() as stack:
            if self.cluster_config is not None:
                launcher = _import_launcher(self.cluster_config)
                client = stack.enter_context(
                    launcher.launch_cluster(self.cluster_config, task_count)
                )
            elif isinstance(self.client, str):
                client = stack.enter_context(connect_client(self.client))
            elif self.worker_count is not None:
                client = stack.enter_context(local.open_local_client(self.worker_count))
            else:
                client = self.client or stack.enter_context(LocalPool(task_count))
            if isinstance(client, Client):
                if self.client is not None:
                    set_up_cluster(client, restrict_http=False)
                _validate_tevol_versions(client)
                stack.enter_context(relay_worker_messages(client))
            yield client

    def describe_ssh_tunnel(self, dashboard_url: str) -> str:
        """Return the ssh command that forwards a loopback `dashboard_url` to another machine.

        The result is empty if the URL is not on loopback, or if the session seems to be local.
        """
        url = urlsplit(dashboard_url)
        is_remote = self.cluster_config or _REMOTE_SESSION_VARIABLES & set(os.environ)
        if url.hostname != "127.0.0.1" or not is_remote:
            return ""
        port_mapping = f"127.0.0.1:{url.port}:127.0.0.1:{url.port}"
        return (
            f"From another machine, first: ssh -N -L {port_mapping} "
            f"{getpass.getuser()}@{socket.gethostname()}"
        )


def _import_launcher(config: ClusterConfig) -> ModuleType:
    """Import the module that defines `validate_config` and `launch_cluster` for `config`."""
    # Importing dask-jobqueue installs a SIGINT handler that exits with status 0, as on success.
    with preserve_sigint_handler():
        return importlib.import_module(f"{__package__}.{config.launcher_name}")


def _validate_tevol_versions(client: Client) -> None:
    """Raise ClusterError unless the scheduler and its workers have the driver's version of tevol.

    Workers that connect later check their version when they run a task.
    """

    # A nested function is pickled by value, so it also runs where tevol is not installed.
    def describe_installed_version() -> str:
        try:
            import tevol
        except ImportError:
            return "no tevol"
        try:
            from tevol.sampling import SAMPLER_VERSION
        except ImportError:  # a release with another package layout
            return f"tevol {tevol.__version__}"
        return f"tevol {tevol.__version__} (sampler {SAMPLER_VERSION})"

    worker_versions = {
        f"The worker {address}": version
        for address, version in client.run(describe_installed_version, on_error="ignore").items()
    }
    scheduler_version = client.run_on_scheduler(describe_installed_version)
    for process_name, version in {"The scheduler": scheduler_version, **worker_versions}.items():
        if version != f"tevol {format_version()}":
            raise ClusterError(
                f"{process_name} has {version}, and the driver has {format_version()}; install the "
                "same version of tevol on the driver, the scheduler and every worker."
            )
