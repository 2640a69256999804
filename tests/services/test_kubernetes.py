"""Test sweeps against a real Kubernetes API server, its controllers and the Dask operator.

`Kubelet` simulates the node. The driver has only the permissions in deploy/kubernetes/access.yaml.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from importlib import resources
from pathlib import Path

import kr8s
import pytest
import xarray as xr
from helpers.cluster_checks import assert_cluster_is_set_up
from helpers.support import DEPLOY_DIRECTORY, start_command, wait_until, write_spec
from kubelet import (
    Kubelet,
    create_resource,
    get_resource,
    run_kubectl,
    set_container_status,
    set_pod_status,
)
from kubernetes.utils import parse_quantity

import tevol
from tevol.errors import ClusterError
from tevol.execution.client import ClientSource
from tevol.execution.config import WORKER_MEMORY_BYTES, ClusterConfig
from tevol.execution.kubernetes import build_manifest, parse_memory_limit, validate_config
from tevol.progress import wait_reasons

EXAMPLE_CONFIG_TEXT = (
    (DEPLOY_DIRECTORY / "kubernetes.toml").read_text().replace("workers = 20", "workers = 2")
)
CONTROLLER_MANAGER_COMMAND = [
    "kube-controller-manager",
    "--controllers=deployment,replicaset,job,garbagecollector,resourcequota",
    "--bind-address=127.0.0.1",
    "--secure-port=0",
    "--leader-elect=false",
]
OPERATOR_COMMAND = [sys.executable, "-m", "kopf", "run", "--standalone", "--all-namespaces"]
OPERATOR_COMMAND += ["-m", "dask_kubernetes.operator.controller"]
UNSCHEDULABLE_CONDITION = {
    "type": "PodScheduled",
    "status": "False",
    "reason": "Unschedulable",
    "message": "0/3 nodes are available: 3 Insufficient cpu.",
}
IMAGE_PULL_ERROR_STATE = {"waiting": {"reason": "ErrImagePull", "message": "pull access denied"}}
MISSING_SECRET_STATE = {
    "waiting": {"reason": "CreateContainerConfigError", "message": 'secret "tevol-store" not found'}
}


@pytest.fixture(scope="module")
def node(kubernetes, tmp_path_factory):
    """Start the controllers and the operator, and yield a `Kubelet` with `operator_process` set.

    KUBECONFIG then has the driver's credentials, and ADMIN_KUBECONFIG the administrator's.
    """
    directory = tmp_path_factory.mktemp("node")
    chart = resources.files("dask_kubernetes") / "operator/deployment/helm/dask-kubernetes-operator"
    run_kubectl("create", "-f", chart / "crds", "-f", DEPLOY_DIRECTORY / "kubernetes/access.yaml")
    run_kubectl("wait", "--for=condition=Established", "crd", "--all")
    run_kubectl("create", "secret", "generic", "tevol-store", "--from-literal=AWS_REGION=nowhere")

    admin_config_path = os.environ["KUBECONFIG"]
    driver_config = json.loads(Path(admin_config_path).read_text())
    driver_token = run_kubectl("create", "token", "tevol-driver").stdout.strip()
    driver_config["users"][0]["user"]["token"] = driver_token
    driver_config_path = directory / "driver"
    driver_config_path.write_text(json.dumps(driver_config))

    with contextlib.ExitStack() as stack:
        log_file = stack.enter_context((directory / "log").open("w"))

        def start_daemon(command):
            process = subprocess.Popen(command, stdout=log_file, stderr=log_file)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        start_daemon([*CONTROLLER_MANAGER_COMMAND, f"--kubeconfig={admin_config_path}"])
        operator_process = start_daemon(OPERATOR_COMMAND)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("KUBECONFIG", str(driver_config_path))
        patch.setenv("ADMIN_KUBECONFIG", admin_config_path)
        kubelet = stack.enter_context(contextlib.closing(Kubelet(directory)))
        kubelet.operator_process = operator_process
        yield kubelet


@pytest.fixture
def kubelet(node, tmp_path, monkeypatch):
    """Yield `node` in a working directory with the spec s.toml, and reset the cluster afterward."""
    monkeypatch.chdir(tmp_path)
    write_spec("s.toml", matrix="MJ2", T_evol=[50, 80], length=[12, 27, 64], N_seq=20_000)
    yield node
    node.kill_containers()
    run_kubectl("delete", "resourcequotas,limitranges,jobs,events", "--all")
    run_kubectl("apply", "-f", DEPLOY_DIRECTORY / "kubernetes/access.yaml")
    # The run must have deleted all of its resources, whether it succeeded or failed.
    list_arguments = ["get", "daskclusters,deployments,secrets", "-o", "name"]
    wait_until(lambda: run_kubectl(*list_arguments).stdout.split() == ["secret/tevol-store"], 30)


def wait_for_pods(role, pod_count=1):
    """Wait until the only DaskCluster has `pod_count` pods of `role`, and return them."""
    [cluster] = wait_until(lambda: get_resource("daskclusters")["items"], 60)
    selector = f"dask.org/cluster-name={cluster['metadata']['name']},dask.org/component={role}"
    wait_until(lambda: len(get_resource("pods", "-l", selector)["items"]) == pod_count, 60)
    return get_resource("pods", "-l", selector)["items"]


def start_all_pods(kubelet, worker_count):
    """Start the scheduler and `worker_count` workers, and return their containers in that order."""
    pods = wait_for_pods("scheduler") + wait_for_pods("worker", worker_count)
    return [kubelet.start_pod(pod) for pod in pods]


def start_sweep(config_text=EXAMPLE_CONFIG_TEXT, extra_options=""):
    """Run s.toml on the cluster in `config_text`, and return a future of its dataset.

    The sweep runs in a thread of this process, so that a test can read its `wait_reasons`.
    """
    Path("k.toml").write_text(f"{config_text}fault_seconds = 3\n{extra_options}\n")
    future = Future()

    def run_sweep():
        try:
            future.set_result(tevol.run("s.toml", "a.zarr", cluster="k.toml"))
        except Exception as error:  # noqa: BLE001 - `future.result` raises it again
            traceback.print_exc()  # in case the test fails before it reads the result
            future.set_exception(error)

    threading.Thread(target=run_sweep, daemon=True).start()
    return future


def assert_reports_wait_reason(sweep_future, expected_text):
    """Assert that the sweep reports a wait reason with `expected_text`, and is still running."""
    wait_until(lambda: expected_text in wait_reasons.get("cluster", "") or sweep_future.done(), 30)
    assert not sweep_future.done(), sweep_future.exception()


def set_crash_loop_status(pod, restart_count):
    """Mark the container of `pod` as waiting to restart after an unhandled OSError."""
    termination = {"reason": "Error", "exitCode": 1, "message": "Traceback\nOSError: no luck\n"}
    state = {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off 10s"}}
    set_container_status(pod, state, restart_count, lastState={"terminated": termination})


def assert_within_memory_limit(container):
    """Assert that the total memory of the processes in `container` stayed below its limit."""
    peak_bytes = container.peak_memory_bytes
    print(f"peak {peak_bytes / 1e6:.0f} MB of {container.memory_limit_bytes / 1e6:.0f} MB")
    assert 100e6 < peak_bytes < container.memory_limit_bytes
    assert "Pausing worker" not in container.log_path.read_text()


def read_logged_memory_limit(worker):
    """Return the memory limit that Dask logs when the container `worker` starts, as text."""
    wait_until(lambda: "Memory: " in worker.log_path.read_text() or worker.process.poll(), 60)
    log_text = worker.log_path.read_text()
    assert "Memory: " in log_text, log_text
    return log_text.split("Memory: ")[1].splitlines()[0].strip()


def apply_dry_run(resource=None, manifest_path="-"):
    """Validate `resource` or `manifest_path` on the server, and return the error or "accepted"."""
    flags = ["--dry-run=server", "--validate=strict"]
    result = run_kubectl("apply", *flags, "-f", manifest_path, resource=resource, check=False)
    return result.stderr if result.returncode else "accepted"


def test_manifests_pass_strict_server_validation(node):
    assert apply_dry_run(manifest_path=DEPLOY_DIRECTORY / "kubernetes") == "accepted"
    options = ClusterConfig.from_toml(DEPLOY_DIRECTORY / "kubernetes.toml").options
    cluster_manifest = build_manifest("a", "default", 2, options)
    assert apply_dry_run(cluster_manifest) == "accepted"
    for role in ("scheduler", "worker"):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": role}}
        pod["spec"] = cluster_manifest["spec"][role]["spec"]
        assert apply_dry_run(pod) == "accepted"
        pod["spec"]["volumez"] = []  # a misspelled field shows that the validation can fail
        assert "unknown field" in apply_dry_run(pod)


def test_example_config_completes_sweep_within_memory_limit_on_64_core_node(kubelet):
    Path("k.toml").write_text(EXAMPLE_CONFIG_TEXT)
    with start_command("run", "s.toml", "a.zarr", "--cluster", "k.toml") as process:
        scheduler, *workers = start_all_pods(kubelet, worker_count=2)
        assert [read_logged_memory_limit(worker) for worker in workers] == ["1.00 GiB"] * 2
        _, stderr = process.communicate(timeout=120)
    assert process.returncode == 0, stderr
    assert "Traceback" not in stderr
    xr.testing.assert_identical(tevol.open("a.zarr"), tevol.run("s.toml", "local.zarr"))
    for container in (scheduler, *workers):
        assert_within_memory_limit(container)


def test_kubernetes_cluster_has_tls_workaround_and_http_allowlist(kubelet):
    Path("k.toml").write_text(EXAMPLE_CONFIG_TEXT)
    with ThreadPoolExecutor(1) as executor:
        containers_future = executor.submit(start_all_pods, kubelet, worker_count=1)
        with ClientSource.from_options(None, None, "k.toml").open_client(task_count=1) as client:
            containers_future.result()
            client.wait_for_workers(1, timeout=120)
            assert_cluster_is_set_up(client)


def test_transient_pod_errors_are_reported_and_sweep_completes(kubelet):
    # An earlier run would leave such an API object in kr8s's cache. A denied request closes its
    # connections, so port forwarding must not use it.
    _cached_api = kr8s.api(namespace="default")
    # The cluster file sets no memory limit. The namespace's default is tevol's minimum.
    limits = [{"type": "Container", "default": {"memory": WORKER_MEMORY_BYTES}}]
    create_resource("LimitRange", "minimum", spec={"limits": limits})
    sweep_future = start_sweep(EXAMPLE_CONFIG_TEXT.replace("\nresources =", "\n# resources ="))
    [scheduler_pod] = wait_for_pods("scheduler")
    recovering_pod, failing_pod = wait_for_pods("worker", 2)
    for pod in (recovering_pod, failing_pod):
        set_crash_loop_status(pod, 4)  # workers crash until the scheduler is running

    set_container_status(scheduler_pod, IMAGE_PULL_ERROR_STATE)
    assert_reports_wait_reason(sweep_future, "1 scheduler pod: ErrImagePull: pull access denied")
    set_container_status(scheduler_pod, {"waiting": {"reason": "ContainerCreating"}})
    scheduler_name = scheduler_pod["metadata"]["name"]
    pod_reference = {"kind": "Pod", "namespace": "default", "name": scheduler_name}
    create_resource(
        "Event", "mount", involvedObject=pod_reference, type="Warning", message="MountVolume failed"
    )
    assert_reports_wait_reason(sweep_future, "ContainerCreating: MountVolume failed")

    # Revoke the driver's optional permissions, which only serve diagnostics.
    rules = [
        rule for rule in get_resource("role", "tevol-driver")["rules"] if rule["verbs"] != ["list"]
    ]
    rules.append({"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]})
    run_kubectl("patch", "role", "tevol-driver", "-p", json.dumps({"rules": rules}))
    kubelet.start_pod(scheduler_pod)
    assert_reports_wait_reason(
        sweep_future, "0 of 2 workers have started. 2 worker pods: CrashLoopBackOff"
    )
    time.sleep(4)  # longer than fault_seconds
    set_pod_status(recovering_pod, conditions=[UNSCHEDULABLE_CONDITION])
    set_container_status(failing_pod, IMAGE_PULL_ERROR_STATE, 4)
    assert_reports_wait_reason(sweep_future, "1 worker pod: ErrImagePull")
    time.sleep(4)

    worker = kubelet.start_pod(recovering_pod)
    assert read_logged_memory_limit(worker) == f"{WORKER_MEMORY_BYTES / 2**20:.2f} MiB"
    xr.testing.assert_identical(sweep_future.result(120), tevol.run("s.toml", "local.zarr"))
    assert_within_memory_limit(worker)
    assert not wait_reasons


def test_missing_secret_aborts_run(kubelet):
    sweep_future = start_sweep()
    failing_pod, pending_pod = wait_for_pods("worker", 2)
    set_container_status(failing_pod, MISSING_SECRET_STATE)
    # The run must not wait for this pod, which would have the same error on any node.
    set_pod_status(pending_pod, conditions=[UNSCHEDULABLE_CONDITION])
    [scheduler_pod] = wait_for_pods("scheduler")
    kubelet.start_pod(scheduler_pod)
    with pytest.raises(ClusterError, match=r'No worker pod can start.*"tevol-store" not found'):
        sweep_future.result(30)


def test_image_pull_error_aborts_run(kubelet):
    sweep_future = start_sweep()
    [scheduler_pod] = wait_for_pods("scheduler")
    set_container_status(scheduler_pod, IMAGE_PULL_ERROR_STATE)
    with pytest.raises(ClusterError, match=r"No scheduler pod can start.*pull access denied"):
        sweep_future.result(30)


def test_scheduler_crash_loop_aborts_run(kubelet):
    sweep_future = start_sweep()
    [scheduler_pod] = wait_for_pods("scheduler")
    set_crash_loop_status(scheduler_pod, 1)
    assert_reports_wait_reason(sweep_future, "CrashLoopBackOff")
    set_crash_loop_status(scheduler_pod, 3)
    with pytest.raises(ClusterError, match=r"can start.*status 1: OSError: no luck"):
        sweep_future.result(30)


def test_exceeded_resource_quota_aborts_run(kubelet):
    create_resource("ResourceQuota", "small", spec={"hard": {"requests.cpu": "500m"}})
    wait_until(lambda: get_resource("resourcequota", "small")["status"].get("used"), 30)
    with pytest.raises(ClusterError, match=r"can start.*exceeded quota: small"):
        start_sweep().result(30)


def test_operator_error_for_memory_request_above_limit_aborts_run(kubelet):
    with pytest.raises(ClusterError, match=r"can start.*must be less than or equal to memory"):
        start_sweep(EXAMPLE_CONFIG_TEXT.replace('"600Mi"', '"2Gi"')).result(30)


def test_unschedulable_scheduler_times_out_after_start_seconds(kubelet):
    sweep_future = start_sweep(extra_options="start_seconds = 6")
    [scheduler_pod] = wait_for_pods("scheduler")
    set_pod_status(scheduler_pod, conditions=[UNSCHEDULABLE_CONDITION])
    with pytest.raises(ClusterError, match=r"ready in 6 s.*Unschedulable.*Insufficient cpu"):
        sweep_future.result(30)


def test_unresponsive_operator_is_named_in_error(kubelet):
    kubelet.operator_process.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(ClusterError, match="The Dask operator has made no scheduler pod"):
            start_sweep(extra_options="start_seconds = 1").result(30)
    finally:
        kubelet.operator_process.send_signal(signal.SIGCONT)


@pytest.mark.parametrize(
    ("exit_status", "is_evicted", "expected_failure_count", "should_fail_job"),
    [(1, False, 1, False), (130, False, 1, False), (130, True, 0, False), (2, False, 1, True)],
)
def test_driver_job_stops_retrying_only_on_invalid_input(
    kubelet, exit_status, is_evicted, expected_failure_count, should_fail_job
):
    job = json.loads(
        run_kubectl("create", "-f", DEPLOY_DIRECTORY / "kubernetes/driver.yaml", "-ojson").stdout
    )
    selector = f"batch.kubernetes.io/controller-uid={job['metadata']['uid']}"
    [pod] = wait_until(lambda: get_resource("pods", "-l", selector)["items"], 30)
    container_status = {"name": "driver", "state": {"terminated": {"exitCode": exit_status}}}
    conditions = [{"type": "DisruptionTarget", "status": "True"}] if is_evicted else []
    set_pod_status(pod, phase="Failed", containerStatuses=[container_status], conditions=conditions)
    # Wait until the job controller has counted the failed pod.
    wait_until(
        lambda: "finalizers" not in get_resource("pod", pod["metadata"]["name"])["metadata"], 30
    )
    wait_until(
        lambda: not get_resource("job", "tevol-driver")["status"].get("uncountedTerminatedPods"), 30
    )
    job_status = get_resource("job", "tevol-driver")["status"]
    assert job_status.get("failed", 0) == expected_failure_count
    assert ("PodFailurePolicy" in str(job_status)) == should_fail_job


def test_wait_reason_is_printed_and_sigterm_deletes_cluster(kubelet):
    """An evicted driver gets SIGTERM. The `kubelet` fixture checks that no resource remains."""
    Path("k.toml").write_text(EXAMPLE_CONFIG_TEXT)
    environment = os.environ | {"TEVOL_PROGRESS": "on"}
    with start_command(
        "run", "s.toml", "a.zarr", "--cluster", "k.toml", env=environment
    ) as process:
        [scheduler_pod] = wait_for_pods("scheduler")
        set_pod_status(scheduler_pod, conditions=[UNSCHEDULABLE_CONDITION])
        assert any("Unschedulable: 0/3 nodes are available" in line for line in process.stderr)
        process.terminate()
        assert process.wait(30) == 130


@pytest.mark.parametrize("quantity", ["1Gi", "600M", "1.5G", "1e9", "2E", "600m", ".5Ti", 10**9])
def test_parse_memory_limit_matches_kubernetes_client(quantity):
    options = {"resources": {"limits": {"memory": quantity}}}
    assert parse_memory_limit(options) == int(parse_quantity(quantity))


@pytest.mark.parametrize(
    ("option_line", "expected_message"),
    [
        ('resources.limits.memory = "400Mi"', "needs at least"),
        ('resources.limits.memory = "600m"', "is 0 bytes"),
        ('resources.limits.memory = "1GB"', "not a quantity"),
        ('resources.limits = "1Gi"', "must be a table"),
        ('start_seconds = "long"', "must be a number"),
        ('env.AWS_SECRET_ACCESS_KEY = "hunter2"', "looks like a credential"),
        ('env.AZURE_STORAGE_ACCOUNT_KEY = "hunter2"', "looks like a credential"),
        ('env.AWS_SESSION_TOKEN = "hunter2"', "looks like a credential"),
        ('env.AWS_ENDPOINT_URL = "http://me:hunter2@127.0.0.1"', "looks like a credential"),
    ],
)
def test_invalid_option_is_rejected_without_printing_credentials(
    cli, option_line, expected_message
):
    Path("k.toml").write_text(
        f'kind = "kubernetes"\nworkers = 1\n[options]\nimage = "a"\n{option_line}'
    )
    spec = write_spec("s.toml", matrix="MJ2", T_evol=50, length=8, N_seq=1)
    exit_status, _, stderr = cli("run", spec, "a.zarr", "--cluster", "k.toml")
    assert exit_status == 2
    option_name = option_line.partition(" = ")[0]
    assert f"options.{option_name}" in stderr
    assert expected_message in stderr
    assert "hunter2" not in stderr


def test_env_option_accepts_settings_and_credential_file_paths():
    path_variables = {"AWS_WEB_IDENTITY_TOKEN_FILE": "/a", "GOOGLE_APPLICATION_CREDENTIALS": "/b"}
    options = {"image": "a", "env": path_variables | {"OMP_NUM_THREADS": 2}}
    validate_config(ClusterConfig("k.toml", "kubernetes", 1, options))
    [container] = build_manifest("a", "b", 1, options)["spec"]["worker"]["spec"]["containers"]
    environment = {variable["name"]: variable["value"] for variable in container["env"]}
    expected_variables = path_variables | {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    assert environment.items() >= expected_variables.items()
