"""Submit, list, inspect and cancel jobs through the commands of Slurm, SGE, PBS and LSF."""

import getpass
import os
import re
import shlex
import subprocess
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tevol.storage.location import is_credential

_COMMAND_TIMEOUT_SECONDS = 120


class QueueError(Exception):
    """A command of the batch system failed. The message is the command's error output."""


class PendingStatus(NamedTuple):
    """The reason why a job has not started, and whether it can never start."""

    reason: str
    is_unschedulable: bool = False


class BatchQueue:
    """The interface to one batch system. Jobs are identified by the ids that it assigns."""

    exposes_environment = False  # whether other users can read a submitted job's environment
    # Variables with these prefixes hold a user's default filters, which could hide tevol's jobs.
    _FILTER_VARIABLE_PREFIXES = ("SQUEUE_", "SCANCEL_")
    # Patterns of the submit command's confirmation, most specific first. Sites print banners
    # around it, which can contain other numbers.
    _JOB_ID_PATTERNS: tuple[str, ...] = ()

    def submit_job(self, job: Any) -> str:
        """Submit a dask-jobqueue `job`, and return its id.

        The submission method of dask-jobqueue is not used, because it discards bsub's messages.
        """
        command = shlex.split(job.submit_command)
        if getattr(job, "use_stdin", False):
            output = self._run_command(*command, script=job.job_script())
        else:
            with job.job_file() as script_path:
                output = self._run_command(*command, script_path)
        return self.parse_job_id(output)

    def parse_job_id(self, output: str) -> str:
        """Extract the job id from the stdout of the submit command."""
        for pattern in self._JOB_ID_PATTERNS:
            if matches := list(re.finditer(pattern, output, re.MULTILINE)):
                self._record_submission(matches[-1])
                return matches[-1]["job_id"]
        raise QueueError(
            f"the submit command printed no job id; its output was {output.strip()!r}. If a job "
            "was queued, cancel it manually."
        )

    def list_jobs(self) -> dict[str, PendingStatus | None]:
        """Return the status of the user's unfinished jobs by id; None for a started job."""
        raise NotImplementedError

    def inspect_pending_job(self, job_id: str, status: PendingStatus) -> PendingStatus:
        """Refine `status` with the details that the batch system reports for a single job."""
        return status

    def cancel_jobs(self, job_ids: Iterable[str]) -> None:
        self._run_command("qdel", *job_ids)

    def _record_submission(self, confirmation: re.Match[str]) -> None:
        """Store fields of the submit command's `confirmation` for later commands; a no-op here."""

    def _build_environment(self) -> Mapping[str, str]:
        """Return the environment for batch commands: `os.environ` without the job filters.

        Credentials are also removed if `exposes_environment` is true.
        """
        return {
            name: value
            for name, value in os.environ.items()
            if not (
                name.startswith(self._FILTER_VARIABLE_PREFIXES)
                or (self.exposes_environment and is_credential(name))
            )
        }

    def _run_command(self, *command: str, script: str = "", check: bool = True) -> str:
        """Run `command` with `script` as its stdin, and return its stdout.

        If `check` is true, a nonzero exit status raises QueueError. Otherwise the exit status is
        ignored, and stderr is appended to the result.
        """
        try:
            process = subprocess.run(
                command,
                input=script,
                capture_output=True,
                text=True,
                errors="replace",
                env=self._build_environment(),
                timeout=_COMMAND_TIMEOUT_SECONDS,
                # Otherwise Ctrl-C could kill it after it queues a job, before it prints the id.
                start_new_session=True,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise QueueError(f"running {command[0]} failed: {error}") from None
        if process.returncode and check:
            raise QueueError(
                "; ".join((process.stderr or process.stdout).strip().splitlines())
                + f" ({command[0]} exited with status {process.returncode})"
            )
        return process.stdout if check else process.stdout + process.stderr


def _parse_job_rows(listing: str, min_column_count: int) -> dict[str, list[str]]:
    """Return the columns of each row of the queue `listing`, keyed by job id.

    Rows with fewer than `min_column_count` columns are site banners, and are ignored.
    """
    rows = {match[1]: match[0].split() for match in re.finditer(r"(?m)^ *(\d+).*", listing)}
    return {job_id: row for job_id, row in rows.items() if len(row) >= min_column_count}


def _describe_job_state(state_code: str) -> str:
    """Format an SGE or PBS `state_code` as a pending reason; a code with "h" is a held job."""
    is_held = "h" in state_code.casefold()
    return f"state {state_code}, held" if is_held else f"state {state_code}"


class Slurm(BatchQueue):
    """The Slurm workload manager."""

    _JOB_ID_PATTERNS = (
        r"Submitted batch job (?P<job_id>\d+)(?: on cluster (?P<cluster>\S+))?",
        r"^(?P<job_id>\d+)(?:;(?P<cluster>\S+))?\s*$",  # --parsable
    )
    # These limits apply to a single job. Limits on a user or a group clear as other jobs end.
    _UNSCHEDULABLE_PATTERN = re.compile(
        r"Partition(TimeLimit|NodeLimit|Config)|BadConstraints|Invalid(Account|QOS)|\w+NotAllowed"
        r"|\w+Per(Job|Node)\w*|QOSMin\w+|MaxMemPerLimit|DependencyNeverSatisfied"
    )

    def __init__(self) -> None:
        self._remote_clusters: set[str] = set()  # non-default clusters that received a job

    def _record_submission(self, confirmation: re.Match[str]) -> None:
        if confirmation["cluster"]:
            self._remote_clusters.add(confirmation["cluster"])

    def _get_cluster_arguments(self) -> list[str]:
        if not self._remote_clusters:
            return []
        return [f"--clusters={','.join(sorted(self._remote_clusters))}"]

    def list_jobs(self) -> dict[str, PendingStatus | None]:
        options = "--noheader", "--all", "--format=%A %T %r", f"--user={getpass.getuser()}"
        statuses: dict[str, PendingStatus | None] = {}
        listing = self._run_command("squeue", *options, *self._get_cluster_arguments())
        for job_id, (_, state, *reason_words) in _parse_job_rows(listing, 2).items():
            reason = " ".join(reason_words).replace("None", "not yet considered")
            is_unschedulable = bool(self._UNSCHEDULABLE_PATTERN.fullmatch(reason))
            statuses[job_id] = (
                PendingStatus(reason, is_unschedulable) if state == "PENDING" else None
            )
        return statuses

    def cancel_jobs(self, job_ids: Iterable[str]) -> None:
        self._run_command(
            "scancel", f"--user={getpass.getuser()}", *self._get_cluster_arguments(), *job_ids
        )


class GridEngine(BatchQueue):
    """Sun Grid Engine and its successors."""

    exposes_environment = True
    _JOB_ID_PATTERNS = (
        r"Your job(?:-array)? (?P<job_id>\d+)\S* \(.*\) has been submitted",
        r"^(?P<job_id>\d+)\s*$",  # -terse
    )
    _REJECTION_PATTERN = re.compile(r"(?:\(-l .*\) )?cannot run .*|queue .* dropped because .*")
    _HARD_LIMIT_PATTERN = re.compile(
        r"because of cluster queue|offers only [qhg][fF]:|hard queue list"
    )

    def list_jobs(self) -> dict[str, PendingStatus | None]:
        rows = _parse_job_rows(self._run_command("qstat", "-u", getpass.getuser()), 5)
        states = {job_id: columns[4] for job_id, columns in rows.items()}
        return {
            job_id: PendingStatus(_describe_job_state(state), "E" in state)
            if "q" in state or "E" in state
            else None
            for job_id, state in states.items()
        }

    def inspect_pending_job(self, job_id: str, status: PendingStatus) -> PendingStatus:
        if status.is_unschedulable:
            errors = re.findall(
                r"(?m)^error reason.*?:\s+(.*)", self._run_command("qstat", "-j", job_id)
            )
            return PendingStatus(", ".join([status.reason, *errors[:1]]), is_unschedulable=True)
        # `-w v` tests whether the job could run on an empty cluster. It treats any load as full,
        # so only rejections by a hard limit are conclusive.
        output = self._run_command("qalter", "-w", "v", job_id, check=False)
        rejections = self._REJECTION_PATTERN.findall(output)
        if (
            "no suitable queues" in output
            and rejections
            and all(map(self._HARD_LIMIT_PATTERN.search, rejections))
        ):
            return PendingStatus(rejections[0], is_unschedulable=True)
        # `-w p` tests the job against the current state of the cluster.
        current_rejections = self._REJECTION_PATTERN.findall(
            self._run_command("qalter", "-w", "p", job_id, check=False)
        )
        return PendingStatus(", ".join([status.reason, *current_rejections[:1]]))


class PBS(BatchQueue):
    """The PBS family of batch systems, including Torque."""

    exposes_environment = True
    _JOB_ID_PATTERNS = (
        r"^(?P<job_id>\d+)\.[A-Za-z][\w.@:-]*\s*$",  # with the server's name
        r"^(?P<job_id>\d+)(?:\.\S+)?\s*$",
    )

    def list_jobs(self) -> dict[str, PendingStatus | None]:
        rows = _parse_job_rows(self._run_command("qstat", "-u", getpass.getuser()), 3)
        states = {job_id: columns[-2] for job_id, columns in rows.items()}
        return {
            job_id: PendingStatus(_describe_job_state(state)) if state in "QHW" else None
            for job_id, state in states.items()
            if state not in "CF"  # Torque also lists finished jobs
        }

    def inspect_pending_job(self, job_id: str, status: PendingStatus) -> PendingStatus:
        # qstat wraps long values onto lines that start with a tab.
        output = self._run_command("qstat", "-f", job_id).replace("\n\t", "")
        match = re.search(r"(?m)^ *comment = (.*)", output)
        if not match:
            return status
        comment = match[1]
        is_unschedulable = comment.startswith("Can Never Run") or "too many failed" in comment
        return PendingStatus(comment, is_unschedulable)


class LSF(BatchQueue):
    """The LSF batch system."""

    _JOB_ID_PATTERNS = (r"Job <(?P<job_id>\d+)> is submitted", r"^Job <(?P<job_id>\d+)>")

    def list_jobs(self) -> dict[str, PendingStatus | None]:
        try:
            rows = _parse_job_rows(self._run_command("bjobs", "-w", "-u", getpass.getuser()), 3)
        except QueueError as error:
            if "job found" not in str(error):  # older versions fail on an empty queue
                raise
            return {}
        states = {job_id: columns[2] for job_id, columns in rows.items()}
        return {
            job_id: PendingStatus(f"state {state}") if state in ("PEND", "PSUSP") else None
            for job_id, state in states.items()
            if state not in ("DONE", "EXIT")
        }

    def inspect_pending_job(self, job_id: str, status: PendingStatus) -> PendingStatus:
        reasons = re.findall(r"(?m)^ +(\D.*);$", self._run_command("bjobs", "-p", job_id))
        return PendingStatus("; ".join(reasons[:2])) if reasons else status

    def cancel_jobs(self, job_ids: Iterable[str]) -> None:
        self._run_command("bkill", *job_ids)


QUEUE_CLASSES: dict[str, type[BatchQueue]] = {
    "slurm": Slurm,
    "pbs": PBS,
    "sge": GridEngine,
    "lsf": LSF,
}
