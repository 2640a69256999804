"""Launch a cluster through Dask Gateway, which starts the scheduler and workers with TLS."""

import contextlib
from collections.abc import Iterator
from typing import Any

from dask_gateway import GatewayCluster
from dask_gateway.client import ClusterStatus
from distributed import Client

from tevol.errors import ClusterError
from tevol.execution.config import WORKER_MEMORY_BYTES, ClusterConfig
from tevol.execution.monitoring import monitor_cluster
from tevol.execution.remote import set_up_cluster
from tevol.progress import set_wait_reason

# A gateway reports only a cluster's status to its users, and writes the reasons to its log.
_GATEWAY_LOG_HINT = (
    "The gateway's log records the cause. The gateway's default commands, dask-scheduler and "
    "dask-worker, are provided by deploy/Dockerfile or deploy/gateway-commands."
)
_retained_clusters: list[GatewayCluster] = []


class _RetainedGatewayCluster(GatewayCluster):  # type: ignore[misc]
    """A cluster that stays referenced until the interpreter exits.

    If it were garbage-collected earlier, it would close twice and print a traceback.
    """

    def __init__(self, **options: Any) -> None:
        _retained_clusters.append(self)
        super().__init__(**options)


def validate_config(config: ClusterConfig) -> None:
    """Accept any `config`, because only the gateway can validate its options."""


@contextlib.contextmanager
def launch_cluster(config: ClusterConfig, task_count: int) -> Iterator[Client]:
    """Start a cluster of at most `task_count` workers, and yield a client connected to it."""
    worker_count = min(config.size, task_count)
    with contextlib.ExitStack() as stack:
        set_wait_reason("cluster", "Waiting for the gateway to start a scheduler")
        try:
            cluster = stack.enter_context(_RetainedGatewayCluster(**config.options))
            client = stack.enter_context(cluster.get_client(set_as_default=False))
            set_up_cluster(client, restrict_http=True)  # before any worker starts
            cluster.adapt(minimum=worker_count, maximum=worker_count)  # replaces workers that exit
        except Exception as error:  # noqa: BLE001 - dask-gateway raises the base Exception too
            hint = f". {_GATEWAY_LOG_HINT}" if "failed to start" in str(error) else ""
            raise ClusterError(
                f"{config.path}: the gateway did not start a cluster: {error}{hint}"
            ) from None
        finally:
            set_wait_reason("cluster", "")
        with monitor_cluster(client, lambda: _poll_gateway(cluster, client, worker_count)):
            try:
                yield client
            except ClusterError, OSError:
                # The lost connection can be detected before the monitor detects its cause.
                _validate_gateway_status(cluster)
                raise


def _poll_gateway(cluster: GatewayCluster, client: Client, target_worker_count: int) -> str:
    """Return a status message if fewer than `target_worker_count` workers have started, or "".

    Raise ClusterError if the cluster has stopped, or a worker's memory limit is too low.
    """
    _validate_gateway_status(cluster)
    scheduler_info = client.scheduler_info()
    workers = scheduler_info.get("workers", {})
    for worker in workers.values():
        memory_limit = worker["memory_limit"] or 0
        if 0 < memory_limit < WORKER_MEMORY_BYTES:  # the worker would pause indefinitely
            raise ClusterError(
                f"The gateway gives a worker {memory_limit // 10**6} MB of memory, but a worker "
                f"requires at least {WORKER_MEMORY_BYTES // 10**6} MB. Request more memory in the "
                "cluster file's [options]."
            )
    started_count = scheduler_info.get("n_workers", len(workers))
    if started_count < target_worker_count:
        return f"The gateway has started {started_count} of {target_worker_count} workers"
    return ""


def _validate_gateway_status(cluster: GatewayCluster) -> None:
    """Raise ClusterError if the gateway reports that `cluster` is stopping or has stopped."""
    try:
        status = cluster.gateway.get_cluster(cluster.name).status
    except Exception:  # noqa: BLE001 - a cluster can work while its gateway's API is down
        return
    if status > ClusterStatus.RUNNING:
        raise ClusterError(
            f"The gateway ended the cluster {cluster.name} (status={status.name}), possibly "
            "because workers failed to start or a resource limit was reached. "
            f"{_GATEWAY_LOG_HINT}"
        )
