"""Test the batch systems that cannot be installed here: PBS, LSF and a second Slurm cluster.

Shell scripts with fixed output replace their commands.
"""

import socket
import subprocess
import sys

import dask
import pytest
from helpers.batch import write_cluster_config
from helpers.support import DEPLOY_DIRECTORY, wait_until

from tevol.errors import ClusterError
from tevol.execution import jobqueue
from tevol.execution.config import ClusterConfig
from tevol.progress import get_wait_reasons

PBS_ROW_TEMPLATE = "7.head me batch tevol -- 1 1 1gb 00:10 {} --"  # takes the job's state
LSF_PENDING_ROW = "7 me PEND normal head - tevol Jan 2 10:00"
LSF_OPTIONS = {"walltime": "00:10", "use_stdin": True}


@pytest.fixture
def launch_mock_cluster(tmp_path, monkeypatch):
    """Return a function that mocks batch commands, and returns the context of a one-job cluster.

    `scripts` maps each command name to the body of its shell script. Every call of a command is
    logged to `tmp_path / "calls"`.
    """
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")

    def launch_cluster(cluster_type, scripts, **options):
        for command_name, script in scripts.items():
            script_path = tmp_path / command_name
            script_path.write_text(
                f'#!/bin/sh\necho {command_name} "$@" >> {tmp_path}/calls\n{script}'
            )
            script_path.chmod(0o700)
        config = ClusterConfig.from_toml(write_cluster_config(tmp_path, 1, cluster_type, **options))
        return jobqueue.launch_cluster(config, 1)

    return launch_cluster


def wait_until_client_closes(cluster_context):
    """Enter `cluster_context`, and exit it when the cluster's monitor has closed the client."""
    with cluster_context as client:
        wait_until(lambda: client.status == "closed", 30)


def test_unschedulable_pbs_job_is_deleted_and_error_includes_qstat_comment(
    launch_mock_cluster, tmp_path
):
    print_comment = (
        "printf '    comment = Can Never Run: Insufficient amount of res\\n\\tource: mem\\n'"
    )
    queued_row = PBS_ROW_TEMPLATE.format("Q")
    qstat_script = f'if [ "$1" = -f ]; then {print_comment}; else echo "{queued_row}"; fi'
    scripts = {"qsub": "echo 7.head", "qstat": qstat_script, "qdel": ""}
    with pytest.raises(ClusterError, match="Can Never Run: Insufficient amount of resource: mem"):
        wait_until_client_closes(launch_mock_cluster("pbs", scripts))
    assert "qdel 7" in (tmp_path / "calls").read_text()


@pytest.mark.parametrize(
    ("cluster_type", "scripts", "options"),
    [
        ("pbs", {"qsub": "echo 7.head", "qstat": f"echo '{PBS_ROW_TEMPLATE.format('C')}'"}, {}),
        (
            "lsf",
            {"bsub": "echo 'Job <7>'", "bjobs": "echo No unfinished job found >&2; exit 255"},
            LSF_OPTIONS,
        ),
    ],
)
def test_repeated_job_exits_before_a_worker_connects_raise_cluster_error(
    launch_mock_cluster, cluster_type, scripts, options
):
    with pytest.raises(ClusterError, match="Job 7 ended before its worker connected"):
        wait_until_client_closes(launch_mock_cluster(cluster_type, scripts, **options))


def test_lsf_rejection_and_pending_reasons_are_reported(launch_mock_cluster):
    rejecting_scripts = {"bsub": "echo No such queue >&2; exit 255"}
    with pytest.raises(ClusterError, match="bsub did not accept the job: No such queue"):
        wait_until_client_closes(launch_mock_cluster("lsf", rejecting_scripts, **LSF_OPTIONS))

    bjobs_script = (
        f"echo '{LSF_PENDING_ROW}'; [ $1 = -w ] || echo ' Job slot limit reached: 3 hosts;'"
    )
    pending_scripts = {"bsub": "echo 'Job <7>'", "bjobs": bjobs_script, "bkill": ""}
    with launch_mock_cluster("lsf", pending_scripts, **LSF_OPTIONS):
        assert wait_until(get_wait_reasons) == ["Jobs are pending: Job slot limit reached: 3 hosts"]


def test_slurm_job_listing_and_cancellation_target_the_remote_cluster(
    launch_mock_cluster, tmp_path
):
    squeue_script = (
        'case "$*" in *--clusters=far*) printf "CLUSTER: far\\n7 PENDING Priority\\n";; esac'
    )
    scripts = {
        "sbatch": "echo Submitted batch job 7 on cluster far",
        "squeue": squeue_script,
        "scancel": "",
    }
    with launch_mock_cluster("slurm", scripts):
        assert wait_until(get_wait_reasons) == ["Jobs are pending: Priority"]
    call_log = (tmp_path / "calls").read_text()
    assert call_log.count("sbatch") == 1
    assert call_log.endswith("--clusters=far 7\n")


@pytest.mark.parametrize(
    ("cluster_type", "walltime_directive"),
    [
        ("slurm", "#SBATCH -t 01:00:00"),
        ("pbs", "walltime=01:00:00"),
        ("sge", "h_rt=01:00:00"),
        ("lsf", "#BSUB -W 01:00"),
    ],
)
def test_example_cluster_file_generates_job_script_with_walltime(cluster_type, walltime_directive):
    job_class = getattr(jobqueue.dask_jobqueue, f"{cluster_type.upper()}Cluster").job_cls
    with dask.config.set({f"jobqueue.{cluster_type}.interface": "lo"}):
        options = jobqueue.build_cluster_options(
            ClusterConfig.from_toml(DEPLOY_DIRECTORY / f"{cluster_type}.toml")
        )
    assert "host" not in options.pop("scheduler_options")
    del options["silence_logs"]
    job_script = job_class("tls://127.0.0.1:1", name="a", **options).job_script()
    assert walltime_directive in job_script
    assert "--lifetime 3420s" in job_script
    assert " -V" not in job_script


@pytest.mark.parametrize(
    ("resolved_address", "expected_host"), [("127.0.1.1", "192.0.2.7"), ("192.0.2.9", "login")]
)
def test_default_scheduler_host_is_not_loopback(monkeypatch, resolved_address, expected_host):
    monkeypatch.setattr(socket, "gethostname", lambda: "login")
    monkeypatch.setattr(socket, "gethostbyname", lambda _: resolved_address)
    monkeypatch.setattr(jobqueue, "get_ip", lambda: "192.0.2.7")
    options = jobqueue.build_cluster_options(
        ClusterConfig.from_toml(DEPLOY_DIRECTORY / "slurm.toml")
    )
    assert options["scheduler_options"]["host"] == expected_host


def test_cluster_file_loads_in_background_thread_and_preserves_sigint_handler(tmp_path):
    program = """
import signal, sys
from concurrent.futures import ThreadPoolExecutor
from tevol.execution.client import ClientSource

ThreadPoolExecutor().submit(ClientSource.from_options, None, None, sys.argv[1]).result()
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
"""
    subprocess.run([sys.executable, "-c", program, write_cluster_config(tmp_path)], check=True)
