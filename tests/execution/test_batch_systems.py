"""Test the parsing of batch systems' output, including the banners that HPC sites add to it."""

import pytest

from tevol.execution.batch_systems import QUEUE_CLASSES, BatchQueue, QueueError

# None of the numbers in this banner may be parsed as a job ID.
BANNER = """\
-----------------------------------------------------------------
          Welcome to the Stampede3 Supercomputer
--> Verifying that quota for /home1/01234/me is at 12.5% allocated...OK
2027.01.09 maintenance
24 hours
"""


@pytest.mark.parametrize(
    ("batch_system", "submit_output"),
    [
        ("slurm", "Submitted batch job 4711"),
        ("slurm", "2027\nSubmitted batch job 4711 on cluster c2\n15"),
        ("slurm", "4711"),
        ("slurm", "4711;c2"),
        ("pbs", "2027\n4711.pbs-01.example.org\n99.5"),
        ("pbs", "4711"),
        ("sge", '2027\nYour job 4711 ("tevol-12") has been submitted\n15'),
        ("sge", "4711"),
        ("lsf", "Project <12>\nJob <4711> is submitted to default queue <normal>.\n15"),
    ],
)
def test_parse_job_id_ignores_banners(batch_system, submit_output):
    queue = QUEUE_CLASSES[batch_system]()
    assert queue.parse_job_id(f"{submit_output}\n") == "4711"
    assert queue.parse_job_id(f"{BANNER}{submit_output}\n{BANNER}") == "4711"


@pytest.mark.parametrize("batch_system", QUEUE_CLASSES)
def test_parse_job_id_rejects_output_without_job_id(batch_system):
    with pytest.raises(QueueError, match=r"no job id.*Stampede3"):
        QUEUE_CLASSES[batch_system]().parse_job_id(BANNER)


@pytest.mark.parametrize(
    ("batch_system", "job_row"),
    [
        ("slurm", "4711 RUNNING None"),
        ("pbs", "4711.head me batch tevol -- 1 1 1gb 00:10 R --"),
        ("sge", " 4711 0.5 tevol me r 01/09/2027 10:00:00 all.q@node 1"),
        ("lsf", "4711 me RUN normal head node tevol Jan 2 10:00"),
    ],
)
def test_list_jobs_finds_running_job_after_banner(batch_system, job_row, monkeypatch):
    monkeypatch.setattr(BatchQueue, "_run_command", lambda *_: f"{BANNER}2027\n{job_row}\n")
    assert QUEUE_CLASSES[batch_system]().list_jobs()["4711"] is None  # None means started
