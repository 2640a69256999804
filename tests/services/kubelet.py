"""Simulate a Kubernetes node with 64 cores, whose containers are local processes on loopback.

A container gets its pod's arguments, environment, files and memory limit from the API server. Only
hosts, ports and paths are rewritten. The API server forwards ports to `Kubelet`, as to a real one.
"""

import asyncio
import base64
import contextlib
import json
import os
import re
import signal
import socket
import ssl
import subprocess
import sys
import threading
from pathlib import Path

import psutil
from aiohttp import web
from distributed import Security
from helpers.support import wait_until
from kubernetes.utils import parse_quantity

SCHEDULER_PORT = 8786
DASHBOARD_PORT = 8787
# Dask reads RLIMIT_RSS as it reads a cgroup's memory limit. Linux does not enforce RLIMIT_RSS, so
# `Container` records the peak memory for the tests to check.
SITECUSTOMIZE_TEMPLATE = """
import os, resource
os.cpu_count = lambda: 64
os.sched_getaffinity = lambda _: set(range(64))
resource.setrlimit(resource.RLIMIT_RSS, ({limit}, {limit}))
import dask.system
dask.system.CPU_COUNT = 64
"""


def run_kubectl(*arguments, resource=None, check=True):
    """Run kubectl as the administrator, with any `resource` as JSON on its stdin."""
    stdin_text = resource and json.dumps(resource)
    kubeconfig_path = os.environ.get("ADMIN_KUBECONFIG") or os.environ["KUBECONFIG"]
    command = ["kubectl", f"--kubeconfig={kubeconfig_path}", *arguments]
    result = subprocess.run(command, input=stdin_text, capture_output=True, text=True)
    if check:
        assert result.returncode == 0, result.stderr
    return result


def get_resource(*arguments):
    """Return the parsed output of `kubectl get` with `arguments`."""
    return json.loads(run_kubectl("get", *arguments, "-o", "json").stdout)


def create_resource(resource_type, name, **fields):
    """Create a resource of the core API, with the top-level `fields` in its manifest."""
    resource = {"apiVersion": "v1", "kind": resource_type, "metadata": {"name": name}, **fields}
    run_kubectl("create", "-f", "-", resource=resource)


def set_pod_status(pod, **status):
    """Merge the fields in `status` into the status of `pod`."""
    patch = json.dumps({"status": status})
    pod_name = pod["metadata"]["name"]
    run_kubectl("patch", "pod", pod_name, "--subresource=status", "--type=merge", "-p", patch)


def set_container_status(pod, state, restart_count=0, **fields):
    """Set the `state` of the only container of `pod`, with a matching phase and conditions."""
    [container] = pod["spec"]["containers"]
    is_running = "running" in state
    status = {"name": container["name"], "image": container["image"], "imageID": "", **fields}
    set_pod_status(
        pod,
        phase="Running" if is_running or restart_count else "Pending",
        conditions=[
            {"type": "PodScheduled", "status": "True"},
            {"type": "Ready", "status": str(is_running)},
        ],
        containerStatuses=[
            status | {"state": state, "ready": is_running, "restartCount": restart_count}
        ],
    )


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def is_port_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def read_secret(name):
    """Return the decoded values of the Secret `name`, by key."""
    encoded_values = get_resource("secret", name)["data"]
    return {key: base64.b64decode(value).decode() for key, value in encoded_values.items()}


class Container:
    """This runs the only container of `pod` as a local process, in the new `directory`.

    `host_ports` maps each container port of the scheduler to a loopback port.
    """

    def __init__(self, pod, directory, host_ports):
        [spec] = pod["spec"]["containers"]
        directory.mkdir()
        self.memory_limit_bytes = int(parse_quantity(spec["resources"]["limits"]["memory"]))
        (directory / "sitecustomize.py").write_text(
            SITECUSTOMIZE_TEMPLATE.format(limit=self.memory_limit_bytes)
        )

        environment = {
            "PATH": str(Path(sys.executable).parent),
            "HOME": str(directory),
            "TMPDIR": str(directory),
            "PYTHONPATH": str(directory),
            "TEVOL_CACHE": os.environ["TEVOL_CACHE"],
        }
        for source in spec.get("envFrom", []):
            environment |= read_secret(source["secretRef"]["name"])
        environment |= {variable["name"]: variable["value"] for variable in spec["env"]}

        # Expand $(VARIABLE) as a kubelet does. Then substitute local hosts, ports and paths.
        command = [
            re.sub(r"\$\((\w+)\)", lambda match: environment[match[1]], argument)
            for argument in spec["args"]
        ]
        replacements = {"0.0.0.0": "127.0.0.1"} | {
            f":{container_port}": f":{host_port}"
            for container_port, host_port in host_ports.items()
        }
        for service in get_resource("services")["items"]:
            replacements["//{name}.{namespace}:".format(**service["metadata"])] = "//127.0.0.1:"
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in spec["volumeMounts"]:
            mount_directory = directory / mount["name"]
            mount_directory.mkdir()
            for key, text in read_secret(volumes[mount["name"]]["secret"]["secretName"]).items():
                (mount_directory / key).write_text(text)
            replacements[f"={mount['mountPath']}/"] = f"={mount_directory}/"
        for old_text, new_text in replacements.items():
            command = [argument.replace(old_text, new_text) for argument in command]
        for url in (argument for argument in command if "://" in argument):
            assert "//127.0.0.1:" in url, f"No Service matches the host of {url!r}."
        if spec["name"] == "scheduler":
            command.append(f"--port={host_ports[SCHEDULER_PORT]}")
        else:
            command.append("--host=127.0.0.1")

        self.log_path = directory / "log"
        self.peak_memory_bytes = 0
        with self.log_path.open("w") as log_file:
            self.process = psutil.Popen(
                command,
                env=environment,
                cwd=directory,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )

    def update_peak_memory(self):
        """Update `peak_memory_bytes` with the total RSS of the process and its descendants."""
        with contextlib.suppress(psutil.NoSuchProcess):
            processes = [self.process, *self.process.children(recursive=True)]
            total_rss_bytes = sum(process.memory_info().rss for process in processes)
            self.peak_memory_bytes = max(self.peak_memory_bytes, total_rss_bytes)


class Kubelet:
    """This registers a node, runs pods on request, and serves their forwarded ports."""

    def __init__(self, directory):
        self._directory = directory
        self._containers = []
        self._host_ports = {}  # by container port of the latest scheduler
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        port = find_free_port()
        asyncio.run_coroutine_threadsafe(self._start_server(port), self._loop).result()
        status = {
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        }
        create_resource("Node", "node", status=status)

    def start_pod(self, pod):
        """Bind `pod` to this node, start it, mark it as ready, and return its `Container`."""
        pod_name = pod["metadata"]["name"]
        is_scheduler = "scheduler" in pod_name
        create_resource("Binding", pod_name, target={"kind": "Node", "name": "node"})
        if is_scheduler:
            self._host_ports = {SCHEDULER_PORT: find_free_port(), DASHBOARD_PORT: find_free_port()}
        container = Container(pod, self._directory / pod_name, self._host_ports)
        self._containers.append(container)
        if is_scheduler:  # simulate the readiness probe
            wait_until(lambda: is_port_open(self._host_ports[SCHEDULER_PORT]), 60)
        set_container_status(pod, {"running": {}})
        return container

    def kill_containers(self):
        while self._containers:
            process = self._containers.pop().process
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def close(self):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _poll_memory(self):
        """Update the peak memory of each container, and schedule the next poll."""
        for container in self._containers.copy():
            container.update_peak_memory()
        self._loop.call_later(0.2, self._poll_memory)

    async def _start_server(self, port):
        """Serve the kubelet's port-forwarding route over TLS, and start to poll memory use."""
        security = Security.temporary()
        pem_path = self._directory / "kubelet.pem"
        pem_path.write_text(security.tls_client_key + security.tls_ca_file)
        ssl_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        ssl_context.load_cert_chain(pem_path)
        app = web.Application()
        app.router.add_get("/portForward/{namespace}/{pod}", self._forward_port)
        self._runner = web.AppRunner(app, shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port, ssl_context=ssl_context).start()
        self._poll_memory()

    async def _forward_port(self, request):
        """Relay data between the WebSocket of `request` and a port of the scheduler.

        The first byte of each message is its channel: 0 for data, 1 for errors. The first message
        on each channel contains the port number.
        """
        container_port = int(request.query["port"])
        reader, writer = await asyncio.open_connection(
            "127.0.0.1", self._host_ports[container_port]
        )
        websocket = web.WebSocketResponse()
        await websocket.prepare(request)
        for channel in (b"\0", b"\1"):
            await websocket.send_bytes(channel + container_port.to_bytes(2, "little"))

        async def relay_responses():
            with contextlib.suppress(ConnectionError):
                while data := await reader.read(2**15):
                    await websocket.send_bytes(b"\0" + data)
            await websocket.close()

        relay_task = asyncio.create_task(relay_responses())
        async for message in websocket:
            writer.write(message.data[1:])
        writer.close()
        await relay_task
        return websocket
