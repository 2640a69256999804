"""Launch a DaskCluster through the dask-kubernetes operator, and diagnose its pods.

The `KubeCluster` class of dask-kubernetes supports only unencrypted TCP. This module creates the
same resource with TLS added, and connects to the scheduler through a port forwarded to loopback.
"""

import contextlib
import json
import re
import socket
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

import dask
import httpx
import kr8s
from dask_kubernetes.operator import make_cluster_spec
from distributed import Client
from distributed.utils import LoopRunner

from tevol.errors import ClusterError, InputError, emit_warning, format_suggestion
from tevol.execution.config import NO_MEMORY_PAUSE_ENVIRONMENT, WORKER_MEMORY_BYTES, ClusterConfig
from tevol.execution.credentials import create_security, generate_credentials
from tevol.execution.monitoring import monitor_cluster
from tevol.execution.remote import set_up_cluster
from tevol.progress import set_wait_reason

API_ERRORS = (kr8s.ServerError, kr8s.APITimeoutError, OSError, ValueError, httpx.HTTPError)
# Reasons for which a container waits. Spec errors affect every pod; the other errors can be
# specific to one node.
_SPEC_ERROR_REASONS = {"CreateContainerConfigError", "InvalidImageName"}
_CONTAINER_ERROR_REASONS = _SPEC_ERROR_REASONS | {
    "ErrImagePull",
    "ImagePullBackOff",
    "ErrImageNeverPull",
    "CreateContainerError",
    "RunContainerError",
}

_OPTION_TYPES = {
    "image": str,
    "namespace": str,
    "resources": dict,
    "env": dict,
    "secret": str,
    "start_seconds": float,
    "fault_seconds": float,
}
_TYPE_DESCRIPTIONS = {str: "a string", dict: "a table", float: "a number greater than 0"}
_DEFAULT_START_TIMEOUT_SECONDS = 600
_DEFAULT_ERROR_TIMEOUT_SECONDS = 90  # a kubelet makes four attempts in this time
_TLS_ARGUMENTS = ["--tls-ca-file=/tls/cert", "--tls-cert=/tls/cert", "--tls-key=/tls/key"]
# Each of these libraries would start a thread for every core of the node, whatever the pod's limit.
_SINGLE_THREAD_ENVIRONMENT = {
    f"{library}_NUM_THREADS": "1" for library in ("OPENBLAS", "OMP", "MKL", "NUMBA")
}
_QUANTITY_MULTIPLIERS: dict[str, Any] = {"": 1, "m": Decimal("0.001")} | {
    unit: base**power
    for base, units in ((1000, "k M G T P E"), (1024, "Ki Mi Gi Ti Pi Ei"))
    for power, unit in enumerate(units.split(), 1)
}
_CREDENTIAL_NAME_PATTERN = re.compile(r"SECRET|PASSW|(KEY|KEY_ID|TOKEN|CREDENTIALS?|_SAS)$", re.I)
_PATH_NAME_PATTERN = re.compile(r"_(FILE|PATH|DIR)$|^GOOGLE_APPLICATION_CREDENTIALS$", re.I)
_CREDENTIAL_VALUE_PATTERN = re.compile(r"://[^/\s]+@|\bsig=|AccountKey=|PRIVATE.KEY", re.I)

DaskCluster = kr8s.objects.new_class("DaskCluster", "kubernetes.dask.org/v1")


class _PodStatus(NamedTuple):
    """The state of one pod, with the reason and the message that Kubernetes reports."""

    reason: str
    message: str = ""
    is_error: bool = False
    pod_name: str = ""


class PodMonitor:
    """Reports why the pods of a cluster are not ready.

    It raises ClusterError when an error has blocked all pods for `error_timeout_seconds`.
    """

    def __init__(self, api: Any, cluster_name: str, error_timeout_seconds: float) -> None:
        self._api = api
        self._cluster_name = cluster_name
        self._error_timeout_seconds = error_timeout_seconds
        self._last_healthy_time = time.monotonic()
        self._initial_restart_counts: dict[str, int] = {}  # by pod name, at its first poll

    def wait_for_scheduler(self, timeout_seconds: float) -> Any:
        """Return the scheduler's pod when it is ready, or raise ClusterError at the timeout."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            try:
                pods = self._list_role_resources("pods", "scheduler")
                for pod in pods:
                    if _find_condition(pod, "Ready").get("status") == "True":
                        self._last_healthy_time = time.monotonic()
                        return pod
                reason = self._diagnose_pods("scheduler", pods, has_connected_workers=False)
            except API_ERRORS as error:
                if _is_forbidden_error(error):
                    raise
                reason = self._handle_api_error(error)
            if time.monotonic() > deadline:
                raise ClusterError(
                    f"No scheduler was ready in {timeout_seconds} s (options.start_seconds). "
                    f"{reason}."
                )
            set_wait_reason("cluster", reason)
            time.sleep(1)

    def poll_workers(self, client: Client, target_worker_count: int) -> str:
        """Return why fewer than `target_worker_count` workers are connected, or "" if all are."""
        scheduler_info = client.scheduler_info()
        connected_count = scheduler_info.get("n_workers", len(scheduler_info.get("workers", ())))
        if connected_count >= target_worker_count:
            self._last_healthy_time = time.monotonic()
            return ""
        try:
            reason = self._diagnose_pods(
                "worker",
                self._list_role_resources("pods", "worker"),
                has_connected_workers=connected_count > 0,
            )
        except API_ERRORS as error:
            reason = self._handle_api_error(error)
        return f"{connected_count} of {target_worker_count} workers have started. {reason}"

    def remove_finalizers(self) -> None:
        """Allow the deletion of a cluster whose scheduler the operator failed to create.

        Otherwise the operator would retain the deleted cluster, and retry indefinitely.
        """
        with contextlib.suppress(kr8s.NotFoundError, *API_ERRORS):
            if self._read_operator_error("scheduler"):
                metadata = {"name": self._cluster_name, "namespace": self._api.namespace}
                cluster = DaskCluster({"metadata": metadata}, api=self._api)
                cluster.patch({"metadata": {"finalizers": None}})

    def _handle_api_error(self, error: Exception) -> str:
        """Describe `error`, and restart the error timeout, because the pods' state is unknown."""
        self._last_healthy_time = time.monotonic()
        return f"Cannot get the pod states from Kubernetes: {error}"

    def _diagnose_pods(self, role: str, pods: list[Any], *, has_connected_workers: bool) -> str:
        """Describe the most severe status among the `pods` of `role`, "scheduler" or "worker"."""
        # An evicted pod remains listed along with its replacement.
        live_pods = [pod for pod in pods if pod["status"].get("phase") != "Failed"]
        statuses = [self._get_pod_status(pod) for pod in live_pods or pods]
        for deployment in self._list_role_resources("deployments", role):
            # A quota or an admission policy can prevent the creation of a pod.
            if failure := _find_condition(deployment, "ReplicaFailure"):
                statuses.append(_PodStatus(failure["reason"], failure["message"], is_error=True))
        if not statuses and (operator_error := self._read_operator_error(role)):
            statuses.append(_PodStatus("The operator failed", operator_error, is_error=True))
        if not statuses:
            self._last_healthy_time = time.monotonic()
            return f"The Dask operator has made no {role} pod yet"

        reason_counts = Counter(status.reason for status in statuses)
        worst_status = max(
            statuses,
            key=lambda status: (
                status.is_error,
                status.reason != "Running",
                reason_counts[status.reason],
            ),
        )
        message = worst_status.message
        if not message and worst_status.reason != "Running":  # a running pod's warnings are stale
            message = self._read_last_warning(worst_status.pod_name)
        description = ": ".join(filter(None, [worst_status.reason, message.rstrip(".")]))
        is_blocked = (
            all(status.is_error for status in statuses)
            or reason_counts.keys() & _SPEC_ERROR_REASONS
        )
        if has_connected_workers or not is_blocked:
            self._last_healthy_time = time.monotonic()
        elif time.monotonic() - self._last_healthy_time >= self._error_timeout_seconds:
            raise ClusterError(
                f"No {role} pod can start: errors persisted for {self._error_timeout_seconds} s "
                f"(options.fault_seconds). {description}."
            )
        pod_count = reason_counts[worst_status.reason]
        noun = "pods" if pod_count > 1 else "pod"
        return f"{pod_count} {role} {noun}: {description}"

    def _get_pod_status(self, pod: Any) -> _PodStatus:
        """Summarize the phase, the scheduling condition and the Dask container of `pod`."""
        pod_name = pod["metadata"]["name"]
        status = pod["status"]
        if status.get("phase") == "Failed":
            return _PodStatus(
                status.get("reason", "Failed"),
                status.get("message", ""),
                is_error=True,
                pod_name=pod_name,
            )
        scheduling = _find_condition(pod, "PodScheduled")
        if scheduling.get("status") == "False":
            return _PodStatus(
                scheduling.get("reason", "Pending"),
                scheduling.get("message", ""),
                pod_name=pod_name,
            )
        for container in status.get("containerStatuses", []):
            if container["name"] not in ("scheduler", "worker"):  # a sidecar container
                continue
            state = container["state"]
            restart_count = container["restartCount"]
            waiting_state = state.get("waiting", {})
            # Workers crash until the scheduler is up, so earlier restarts do not count.
            initial_restart_count = self._initial_restart_counts.setdefault(pod_name, restart_count)
            is_crash_loop = restart_count - initial_restart_count >= 2
            last_state = container.get("lastState", {})
            termination = state.get("terminated") or last_state.get("terminated")
            if waiting_state.get("reason") in _CONTAINER_ERROR_REASONS:
                return _PodStatus(
                    waiting_state["reason"],
                    waiting_state.get("message", ""),
                    is_error=True,
                    pod_name=pod_name,
                )
            if termination and (is_crash_loop or "running" not in state):
                summary = f"{termination.get('reason', 'Ended')}, status {termination['exitCode']}"
                log_lines = termination.get("message", "").strip().splitlines()
                message = ": ".join([summary, *log_lines[-1:]])
                return _PodStatus(
                    "CrashLoopBackOff", message, is_error=is_crash_loop, pod_name=pod_name
                )
            return _PodStatus(
                waiting_state.get("reason", "Running"),
                waiting_state.get("message", ""),
                pod_name=pod_name,
            )
        return _PodStatus("Pending", pod_name=pod_name)

    def _read_operator_error(self, role: str) -> str:
        """Return the operator's last error for `role`, which it stores in an annotation, or ""."""
        resource_type, resource_name = {
            "scheduler": ("daskclusters", self._cluster_name),
            "worker": ("daskworkergroups", f"{self._cluster_name}-default"),
        }[role]
        for resource in self._query_resources(
            resource_type, field_selector=f"metadata.name={resource_name}"
        ):
            for key, annotation in resource["metadata"].get("annotations", {}).items():
                is_handler_progress = key.startswith("kopf.zalando.org/dask")
                if is_handler_progress and (message := json.loads(annotation).get("message")):
                    return str(message)
        return ""

    def _read_last_warning(self, pod_name: str) -> str:
        """Return the message of the pod's latest warning event, or "".

        Failures to mount a volume or to set up the network are reported only as events.
        """
        events = self._query_resources(
            "events", field_selector=f"involvedObject.name={pod_name},type=Warning"
        )
        last_event: Any = max(
            events, key=lambda event: event.get("lastTimestamp") or "", default={}
        )
        return " ".join(last_event.get("message", "").split())

    def _list_role_resources(self, resource_type: str, role: str) -> list[Any]:
        """Return this cluster's resources for `role`, except those that are being deleted."""
        labels = {"dask.org/cluster-name": self._cluster_name, "dask.org/component": role}
        resources = self._query_resources(resource_type, label_selector=labels)
        return [
            resource for resource in resources if "deletionTimestamp" not in resource["metadata"]
        ]

    def _query_resources(self, resource_type: str, **selectors: Any) -> list[Any]:
        """List the resources that match `selectors`; [] if access is denied, except for pods."""
        try:
            return list(self._api.get(resource_type, raw=True, **selectors))
        except kr8s.ServerError as error:
            # Only the permission to list pods is required; other resources serve diagnostics.
            if resource_type != "pods" and _is_forbidden_error(error):
                return []
            raise


def _find_condition(resource: Any, condition_type: str) -> dict[str, str]:
    """Return the status condition of `resource` with `condition_type`, or an empty dictionary."""
    conditions = resource["status"].get("conditions", [])
    return next((condition for condition in conditions if condition["type"] == condition_type), {})


def _is_forbidden_error(error: Exception) -> bool:
    """Return whether `error` is an HTTP 403 response from the Kubernetes API."""
    response = getattr(error, "response", None)
    return response is not None and response.status_code == httpx.codes.FORBIDDEN


def parse_memory_limit(options: dict[str, Any]) -> int | None:
    """Return the memory limit of each pod in bytes, or None if `options` sets none.

    Dask's parser is not used, because it misreads some Kubernetes quantities, such as 600m.
    """
    limits = options.get("resources", {}).get("limits", {})
    if not isinstance(limits, dict):
        raise ValueError(
            'limits must be a table, such as { memory = "1Gi" }, '
            f"got a value of type {type(limits).__name__}"
        )
    if "memory" not in limits:
        return None
    match = re.fullmatch(r"\+?((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d\d?)?)(.*)", str(limits["memory"]))
    if not match or match[2] not in _QUANTITY_MULTIPLIERS:
        raise ValueError(f"limits.memory is {limits['memory']}, not a quantity such as 1Gi or 600M")
    return int(Decimal(match[1]) * _QUANTITY_MULTIPLIERS[match[2]])


def build_manifest(
    cluster_name: str, namespace: str, worker_count: int, options: dict[str, Any]
) -> dict[str, Any]:
    """Return a DaskCluster whose pods read their TLS credentials from the Secret `cluster_name`."""
    environment = _SINGLE_THREAD_ENVIRONMENT | NO_MEMORY_PAUSE_ENVIRONMENT
    environment |= {key: str(value) for key, value in options.get("env", {}).items()}
    manifest: dict[str, Any] = make_cluster_spec(
        cluster_name,
        options["image"],
        worker_count,
        resources=options.get("resources", {}),
        env=environment,
    )
    manifest["metadata"]["namespace"] = namespace
    scheduler = manifest["spec"]["scheduler"]
    worker = manifest["spec"]["worker"]
    arguments_by_role = {
        "scheduler": ["--host=0.0.0.0", "--protocol=tls", "--dashboard-address=127.0.0.1:8787"],
        "worker": [
            f"tls://{cluster_name}-scheduler.{namespace}:8786",
            "--nthreads=1",
            # Dask's default divides the memory by the node's core count. 1.0 means all the memory
            # that is available to the container.
            f"--memory-limit={parse_memory_limit(options) or 1.0}",
            "--dashboard-address=127.0.0.1:0",
            "--no-dashboard",
        ],
    }
    for role, pod_spec in (("scheduler", scheduler["spec"]), ("worker", worker["spec"])):
        [container] = pod_spec["containers"]
        container["args"] = ["dask", role, *arguments_by_role[role], *_TLS_ARGUMENTS]
        # After a crash, the pod's status then contains the end of its log.
        container["terminationMessagePolicy"] = "FallbackToLogsOnError"
        container["volumeMounts"] = [{"name": "tls", "mountPath": "/tls", "readOnly": True}]
        pod_spec["volumes"] = [{"name": "tls", "secret": {"secretName": cluster_name}}]

    [worker_container] = worker["spec"]["containers"]
    worker_container["args"].append("--name=$(DASK_WORKER_NAME)")
    worker_container["envFrom"] = (
        [{"secretRef": {"name": options["secret"]}}] if "secret" in options else []
    )
    [scheduler_container] = scheduler["spec"]["containers"]
    # The default probes query the dashboard, which listens only on the pod's loopback interface.
    scheduler_container["readinessProbe"] = scheduler_container["livenessProbe"] = {
        "tcpSocket": {"port": "tcp-comm"},
        "initialDelaySeconds": 10,
    }
    del scheduler["service"]["ports"][1:]
    return manifest


def validate_config(config: ClusterConfig) -> None:
    """Raise InputError if an option of `config` is invalid, or would expose a credential."""
    options = config.options
    if unknown_keys := sorted(options.keys() - _OPTION_TYPES):
        hint = format_suggestion(unknown_keys[0], _OPTION_TYPES)
        raise InputError(
            f"{config.path}: the key options.{unknown_keys[0]} is not one of the supported "
            f"options: {', '.join(_OPTION_TYPES)}.{hint}"
        )
    if "image" not in options:
        raise InputError(
            f"{config.path}: options.image is missing; set it to a container image with tevol, "
            "such as the image that deploy/Dockerfile builds."
        )
    # These messages omit the value, which could be a credential.
    for key, value in options.items():
        expected_type = _OPTION_TYPES[key]
        if expected_type is float:
            is_valid = type(value) in (int, float) and value > 0
        else:
            is_valid = isinstance(value, expected_type)
        if not is_valid:
            raise InputError(
                f"{config.path}: options.{key} must be {_TYPE_DESCRIPTIONS[expected_type]}, got an "
                f"invalid {type(value).__name__} value."
            )
    for name, value in options.get("env", {}).items():
        if type(value) not in (str, int, float):
            raise InputError(
                f"{config.path}: options.env.{name} must be a string or a number, got a value of "
                f"type {type(value).__name__}."
            )
        is_path_variable = _PATH_NAME_PATTERN.search(name)
        has_credential_name = _CREDENTIAL_NAME_PATTERN.search(name) and not is_path_variable
        if has_credential_name or _CREDENTIAL_VALUE_PATTERN.search(str(value)):
            raise InputError(
                f"{config.path}: options.env.{name} looks like a credential, which anyone who can "
                "list pods could read. Store the value in a Kubernetes Secret, and set "
                "options.secret to that Secret's name."
            )
    try:
        memory_limit = parse_memory_limit(options)
    except ValueError as error:
        raise InputError(f"{config.path}: options.resources.{error}.") from None
    if memory_limit is not None and memory_limit < WORKER_MEMORY_BYTES:
        raise InputError(
            f"{config.path}: options.resources.limits.memory is {memory_limit:,} bytes; "
            f"a worker needs at least {WORKER_MEMORY_BYTES:,} bytes "
            f"({WORKER_MEMORY_BYTES // 10**6}M)."
        )


@contextlib.contextmanager
def launch_cluster(config: ClusterConfig, task_count: int) -> Iterator[Client]:
    """Create a cluster of at most `task_count` workers, yield a client, and then delete it."""
    options = config.options
    cluster_name = f"tevol-{uuid.uuid4().hex[:8]}"
    certificate, key = generate_credentials()
    security = create_security(certificate, key)
    worker_count = min(config.size, task_count)
    with contextlib.ExitStack() as stack:
        stack.callback(set_wait_reason, "cluster", "")
        try:
            # After a denied request or an expired token, kr8s closes all connections of that API
            # object, so port forwarding uses a separate one. With no argument, kr8s would return
            # any cached API, such as an earlier run's `api`; an empty context is the current one.
            forwarding_api = kr8s.api(context="")
            namespace = options.get("namespace") or forwarding_api.namespace
            api = kr8s.api(namespace=namespace)
            monitor = PodMonitor(
                api, cluster_name, options.get("fault_seconds", _DEFAULT_ERROR_TIMEOUT_SECONDS)
            )
            stack.callback(monitor.remove_finalizers)
            secret_manifest = {
                "metadata": {"name": cluster_name, "namespace": namespace},
                "stringData": {"cert": certificate, "key": key},
            }
            for resource in (
                kr8s.objects.Secret(secret_manifest, api=api),
                DaskCluster(
                    build_manifest(cluster_name, namespace, worker_count, options), api=api
                ),
            ):
                resource.create()
                stack.callback(_delete_resource, resource)

            pod_manifest = monitor.wait_for_scheduler(
                options.get("start_seconds", _DEFAULT_START_TIMEOUT_SECONDS)
            )
            scheduler_pod = kr8s.objects.Pod(pod_manifest, api=forwarding_api)
            scheduler_port = stack.enter_context(_forward_port(scheduler_pod, 8786))
            set_wait_reason("cluster", "Connecting to the scheduler's pod")
            # The event loop must outlive the client. Otherwise a call that is in progress when
            # `monitor_cluster` closes the client would never return.
            loop_runner = LoopRunner()
            loop_runner.start()
            stack.callback(loop_runner.stop)
            address = f"tls://127.0.0.1:{scheduler_port}"
            client = stack.enter_context(
                Client(address, loop=loop_runner.loop, security=security, set_as_default=False)
            )
            set_up_cluster(client, restrict_http=True)  # before the dashboard is forwarded
            dashboard_port = stack.enter_context(_forward_port(scheduler_pod, 8787))
            dashboard_url = f"http://127.0.0.1:{dashboard_port}/status"
            stack.enter_context(dask.config.set({"distributed.dashboard.link": dashboard_url}))
        except API_ERRORS as error:
            raise ClusterError(
                f"{config.path}: Kubernetes did not start a cluster: {type(error).__name__}: "
                f"{error}"
            ) from None
        stack.enter_context(
            monitor_cluster(client, lambda: monitor.poll_workers(client, worker_count))
        )
        yield client


@contextlib.contextmanager
def _forward_port(pod: Any, remote_port: int) -> Iterator[int]:
    """Forward a free loopback port to `remote_port` of `pod`, and yield the local port."""
    # kr8s would choose a random port, which an outgoing connection could already be using.
    with socket.create_server(("127.0.0.1", 0)) as probe:
        local_port = probe.getsockname()[1]
    stack = contextlib.ExitStack()
    stack.enter_context(pod.portforward(remote_port, local_port=local_port, address="127.0.0.1"))
    try:
        yield local_port
    finally:
        # Closing blocks until every connection ends, such as a browser's, so it has a timeout.
        closing_thread = threading.Thread(target=stack.close, daemon=True)
        closing_thread.start()
        closing_thread.join(1)


def _delete_resource(resource: Any) -> None:
    """Delete `resource`. A failure only warns, so that it does not mask the run's own error."""
    try:
        resource.delete()
    except kr8s.NotFoundError:
        pass
    except API_ERRORS as error:
        command = f"kubectl delete -n {resource.namespace} {resource.singular} {resource.name}"
        emit_warning(
            f"Could not delete the Kubernetes {resource.singular} {resource.name}: {error}. "
            f"Delete it with: {command}"
        )
