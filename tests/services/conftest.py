"""Fixtures that start real servers on loopback, and a headless browser.

.ci/run installs these programs. The README's test command excludes this directory.
"""

import contextlib
import os
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from selenium import webdriver

SERVICES_DIRECTORY = Path(__file__).parent
S3_ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testkey",
    "AWS_SECRET_ACCESS_KEY": "testsecret",
    "AWS_REGION": "us-east-1",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:18333",
    "AWS_EC2_METADATA_DISABLED": "true",
}
CHROMIUM_FLAGS = [
    "headless",
    "disable-gpu",
    "disable-quic",
    "no-first-run",
    "disable-sync",
    "disable-background-networking",
    "disable-component-update",
]


def kill_daemon(pid_file):
    """Kill the process whose ID is in `pid_file`, and wait until it has exited."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(pid_file.read_text()))
        process.kill()
        while process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.05)


class S3Server:
    """This SeaweedFS server has one bucket, named "bucket", whose data survives a restart."""

    def __init__(self, directory):
        self.directory = directory

    def start(self):
        subprocess.run([SERVICES_DIRECTORY / "s3_up.sh", self.directory], check=True)
        signing_options = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", "testkey:testsecret"]
        subprocess.run(
            ["curl", "-s", *signing_options, "-X", "PUT", "http://127.0.0.1:18333/bucket"],
            check=True,
            capture_output=True,
        )

    def stop(self):
        kill_daemon(self.directory / "weed.pid")


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """Start an `S3Server`, and replace all AWS environment variables with its settings."""
    server = S3Server(tmp_path_factory.mktemp("s3"))
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        for name, value in S3_ENVIRONMENT.items():
            patch.setenv(name, value)
        server.start()
        yield server
    server.stop()


@pytest.fixture(scope="session")
def slurm():
    """Start a single-node Slurm cluster, and point SLURM_CONF at it."""
    # munge requires a path that all users can traverse. pytest's temporary directories are private.
    directory = Path(subprocess.check_output(["mktemp", "-d"], text=True).strip())
    subprocess.run([SERVICES_DIRECTORY / "slurm_up.sh", directory], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
        yield
    subprocess.run([SERVICES_DIRECTORY / "slurm_down.sh", directory], check=True)


@pytest.fixture(scope="session")
def grid_engine(tmp_path_factory):
    """Start a single-node Grid Engine, and yield the prefix that runs a command on that node."""
    directory = tmp_path_factory.mktemp("sge")
    namespace_flags = ["--net", "--uts", "--mount"]
    qmaster_pid_file = directory / "qmaster/qmaster.pid"
    execd_pid_file = directory / "execd/node/execd.pid"
    try:
        subprocess.run(
            ["unshare", *namespace_flags, SERVICES_DIRECTORY / "sge_up.sh", directory], check=True
        )
        qmaster_pid = int(qmaster_pid_file.read_text())
        nsenter_command = ["nsenter", f"--target={qmaster_pid}", *namespace_flags, "--wd=."]
        yield [*nsenter_command, "env", f"SGE_ROOT={directory}", "SGE_CELL=default"]
    finally:
        for pid_file in filter(Path.exists, (qmaster_pid_file, execd_pid_file)):
            kill_daemon(pid_file)


@pytest.fixture(scope="session")
def kubernetes(tmp_path_factory):
    """Start a Kubernetes API server, and point KUBECONFIG at an administrator's credentials."""
    directory = tmp_path_factory.mktemp("kubernetes")
    try:
        subprocess.run([SERVICES_DIRECTORY / "k8s_up.sh", directory], check=True)
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("KUBECONFIG", str(directory / "kubeconfig"))
            yield
    finally:
        kill_daemon(directory / "api.pid")
        kill_daemon(directory / "etcd.pid")


@pytest.fixture
def browser():
    """Start headless Chromium, and yield its Selenium driver."""
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in CHROMIUM_FLAGS:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:  # Chromium's sandbox does not support the root user
        options.add_argument("--no-sandbox")
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    with webdriver.Chrome(options, service) as driver:
        yield driver
