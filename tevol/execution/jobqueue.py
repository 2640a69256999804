"""Launch workers as Slurm, PBS, SGE or LSF jobs, with the scheduler in the driver's process.

dask-jobqueue generates the job scripts. `JobSupervisor` keeps a fixed number of jobs in the queue,
and stops the run if they cannot start. Dask's `adapt` is not used: it only logs a rejected job, and
waits indefinitely for a job that exits before its worker connects.
"""

import contextlib
import inspect
import itertools
import logging
import math
import os
import re
import shlex
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import dask
import dask_jobqueue
from dask.utils import parse_bytes
from distributed import Client, Scheduler, SchedulerPlugin, Security
from distributed.utils import get_ip

from tevol.errors import ClusterError, InputError, emit_warning, format_suggestion
from tevol.execution.batch_systems import QUEUE_CLASSES, BatchQueue, PendingStatus, QueueError
from tevol.execution.config import NO_MEMORY_PAUSE_ENVIRONMENT, WORKER_MEMORY_BYTES, ClusterConfig
from tevol.execution.credentials import create_security, generate_credentials, write_private_file
from tevol.execution.local import ANY_LOOPBACK_PORT
from tevol.execution.monitoring import monitor_cluster
from tevol.execution.plugins import ClusterSetup
from tevol.execution.process_state import create_scratch_directory, preserve_warning_format
from tevol.storage.location import STORAGE_VARIABLE_PREFIXES

# Consecutive jobs that may exit before their worker connects, while no other worker is connected.
_MAX_FAILED_START_COUNT = 3
# Consecutive rejected submissions while no job is queued, which take about three minutes.
_MAX_REJECTION_COUNT = 18
# Time spent submitting in one poll, so that a run can end before thousands of jobs are submitted.
_SUBMISSION_BUDGET_SECONDS = 5
_CONNECT_WARNING_SECONDS = 20
_CANCEL_ATTEMPT_COUNT = 3
_LOG_TAIL_LINE_COUNT = 8

_KEY_FILE_NAME = "key.pem"
_ENVIRONMENT_FILE_NAME = "environment.sh"
_LIST_OPTIONS = {
    "job_script_prologue",
    "job_extra_directives",
    "job_directives_skip",
    "worker_extra_args",
}
# These arguments of dask-jobqueue are set by tevol, so a cluster file may not set them.
_RESERVED_OPTIONS = {
    "security",
    "protocol",
    "n_workers",
    "asynchronous",
    "loop",
    "name",
    "scheduler",
    "self",
    "log_directory",
    "dashboard_address",
    "host",
    "job_cls",
    "scheduler_cls",
}
# A job that does not inherit the complete environment gets these variables, and those of storage.
_FORWARDED_VARIABLE_PREFIXES = (
    "TEVOL_",
    "SSL_CERT_",
    "LD_LIBRARY_PATH",
    "PYTHONPATH",
    "HTTP_PROXY",
    "HTTPS_PROXY",
    "NO_PROXY",
)
_WORKER_PROLOGUE = (
    "export OPENBLAS_NUM_THREADS=${OPENBLAS_NUM_THREADS:-1}",
    *(f"export {name}={value}" for name, value in NO_MEMORY_PAUSE_ENVIRONMENT.items()),
)


class JobLogError(ClusterError):
    """A job failure that refers the user to its log, which must therefore be retained."""


class _ConnectedJobs(SchedulerPlugin):
    """Records the names of the jobs from which a worker has connected.

    A worker is named tevol-JOB or tevol-JOB-PROCESS.
    """

    def __init__(self) -> None:
        self.job_names: set[str] = set()

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        self.job_names.add("-".join(str(scheduler.workers[worker].name).split("-")[:2]))


class JobSupervisor:
    """Keeps `target_job_count` jobs in `queue`, and raises ClusterError if they cannot start."""

    def __init__(
        self, cluster: Any, queue: BatchQueue, target_job_count: int, log_directory: Path
    ) -> None:
        self._cluster = cluster
        self._queue = queue
        self._target_job_count = target_job_count
        self._log_directory = log_directory
        self._job_names_by_id: dict[str, str] = {}  # the submitted jobs that have not ended
        self._unused_job_names = (f"tevol-{number}" for number in itertools.count())
        plugin = _ConnectedJobs()
        cluster.scheduler.add_plugin(plugin)
        self._connected_job_names = plugin.job_names
        self._failed_start_count = 0
        self._rejection_count = 0
        self._suspect_job_id: str | None = None  # a job that was unschedulable at the last poll
        self._job_start_times: dict[str, float] = {}  # of the running jobs, by id

    def poll_jobs(self) -> str:
        """Replace the jobs that have ended, and return why any job has no worker yet, or ""."""
        reasons = []
        if self._job_names_by_id:
            try:
                reasons.append(self._update_job_states(self._queue.list_jobs()))
            except QueueError as error:
                reasons.append(f"Cannot get the job states from the batch system: {error}")
        reasons.append(self._submit_missing_jobs())
        return ". ".join(filter(None, reasons))

    def close(self) -> None:
        """Cancel all jobs, and warn about any that remain.

        The command can fail because a job has just ended, so it is retried with the jobs that the
        queue still lists.
        """
        for attempt in range(_CANCEL_ATTEMPT_COUNT):
            if not self._job_names_by_id:
                return
            time.sleep(attempt)
            try:
                self._queue.cancel_jobs(self._job_names_by_id)
            except QueueError:
                with contextlib.suppress(QueueError):
                    statuses = self._queue.list_jobs()
                    self._job_names_by_id = {
                        job_id: name
                        for job_id, name in self._job_names_by_id.items()
                        if job_id in statuses
                    }
            else:
                return
        if self._job_names_by_id:
            emit_warning(
                f"Could not cancel these jobs in {_CANCEL_ATTEMPT_COUNT} attempts; cancel them "
                f"manually: {' '.join(self._job_names_by_id)}."
            )

    @property
    def _has_workers(self) -> bool:
        return bool(self._cluster.scheduler.workers)

    def _submit_missing_jobs(self) -> str:
        """Submit jobs up to the target count, and return the message of a rejection, or "".

        A rejection can be transient, or due to a per-user limit. It is fatal only if no job is
        queued: at once if no worker has ever connected, and otherwise after repeated rejections.
        """
        deadline = time.monotonic() + _SUBMISSION_BUDGET_SECONDS
        job_spec = self._cluster.new_spec
        while len(self._job_names_by_id) < self._target_job_count and time.monotonic() < deadline:
            job_name = next(self._unused_job_names)
            job = job_spec["cls"](
                self._cluster.scheduler_address, name=job_name, **job_spec["options"]
            )
            try:
                self._job_names_by_id[self._queue.submit_job(job)] = job_name
            except QueueError as error:
                message = f"{job.submit_command} did not accept the job: {error}"
                self._rejection_count = 0 if self._job_names_by_id else self._rejection_count + 1
                max_rejection_count = _MAX_REJECTION_COUNT if self._connected_job_names else 0
                if self._rejection_count > max_rejection_count:
                    raise ClusterError(message) from None
                return message
            self._rejection_count = 0
        return ""

    def _update_job_states(self, statuses: dict[str, PendingStatus | None]) -> str:
        """Process the result of `list_jobs`, and return why any job has no worker yet, or ""."""
        for ended_job_id in self._job_names_by_id.keys() - statuses.keys():
            self._handle_job_exit(ended_job_id)
        pending_statuses = {
            job_id: status for job_id in self._job_names_by_id if (status := statuses[job_id])
        }
        now = time.monotonic()
        self._job_start_times = {
            job_id: self._job_start_times.get(job_id, now)
            for job_id in self._job_names_by_id.keys() - pending_statuses
        }
        if not pending_statuses:
            is_overdue = any(
                now - start_time > _CONNECT_WARNING_SECONDS
                for start_time in self._job_start_times.values()
            )
            if is_overdue and not self._has_workers:
                address = self._cluster.scheduler_address
                return f"Jobs are running, but none has connected to {address}"
            return ""

        job_id = max(pending_statuses, key=lambda key: pending_statuses[key].is_unschedulable)
        reason, is_unschedulable = self._queue.inspect_pending_job(job_id, pending_statuses[job_id])
        # A job that is eligible for several partitions can briefly appear unschedulable, so two
        # consecutive polls must agree.
        is_confirmed = is_unschedulable and self._suspect_job_id == job_id
        self._suspect_job_id = job_id if is_unschedulable else None
        if is_confirmed and not self._job_start_times:
            raise ClusterError(
                f"Job {job_id} can never start. The batch system says: {reason}. Check the "
                "`walltime`, `cores`, `memory` and `queue` options in the cluster file."
            )
        if is_confirmed:  # other jobs have started, so the cause may be this job's node
            self._queue.cancel_jobs([job_id])
        return f"Jobs are pending: {reason}"

    def _handle_job_exit(self, job_id: str) -> None:
        """Stop tracking the ended job `job_id`; raise ClusterError if workers fail to start."""
        had_worker = self._job_names_by_id.pop(job_id) in self._connected_job_names
        self._failed_start_count = 0 if had_worker else self._failed_start_count + 1
        if had_worker or self._has_workers:
            return
        log_tail = self._read_log_tail(job_id)
        has_logged_error = log_tail and "CANCELLED" not in log_tail
        if has_logged_error or self._failed_start_count >= _MAX_FAILED_START_COUNT:
            message = f"Job {job_id} ended before its worker connected."
            if log_tail:
                raise JobLogError(
                    f"{message} The job's log in {self._log_directory} ends with:\n{log_tail}"
                )
            raise ClusterError(
                f"{message} The job wrote no log in {self._log_directory}; check that the compute "
                "nodes can write to that directory."
            )

    def _read_log_tail(self, job_id: str) -> str:
        """Return the last lines of the log files whose names contain `job_id`."""
        lines = []
        for path in sorted(self._log_directory.iterdir(), reverse=True):
            if job_id in re.findall(r"\d+", path.name) and not path.name.startswith("."):
                lines += path.read_text(errors="replace").splitlines()
        return "\n".join(lines[-_LOG_TAIL_LINE_COUNT:])


@contextlib.contextmanager
def launch_cluster(config: ClusterConfig, task_count: int) -> Iterator[Client]:
    """Start a scheduler and only as many jobs as the tasks can use, and yield a client."""
    cluster_class = getattr(dask_jobqueue, f"{config.cluster_type.upper()}Cluster")
    options = build_cluster_options(config)
    queue = QUEUE_CLASSES[config.cluster_type]()
    job_count = min(config.size, math.ceil(task_count / options["cores"]))
    with contextlib.ExitStack() as stack:
        job_directory = stack.enter_context(_create_job_directory(config))
        options |= {
            "security": _write_credentials(job_directory),
            "log_directory": str(job_directory),
        }
        if queue.exposes_environment:
            options["job_script_prologue"].insert(0, f". {_write_environment_file(job_directory)}")
        options["scheduler_options"] |= {
            "plugins": [ClusterSetup()],
            "local_directory": str(stack.enter_context(create_scratch_directory())),
            "jupyter": False,  # it would add a listener without TLS
        }
        try:
            with preserve_warning_format():
                cluster = stack.enter_context(cluster_class(**options))
        except (ValueError, TypeError, RuntimeError, OSError) as error:
            raise InputError(
                f"{config.path}: cannot create a {cluster_class.__name__} from [options]: {error}"
            ) from None
        client = stack.enter_context(Client(cluster, set_as_default=False))
        supervisor = JobSupervisor(cluster, queue, job_count, job_directory)
        stack.callback(supervisor.close)
        stack.enter_context(monitor_cluster(client, supervisor.poll_jobs))
        yield client


def _write_environment_file(directory: Path) -> Path:
    """Write the variables that a job needs to a private shell script, and return its path.

    Other users can read the variables that `qsub -V` forwards.
    """
    prefixes = (*STORAGE_VARIABLE_PREFIXES, *_FORWARDED_VARIABLE_PREFIXES)
    lines = (
        f"export {name}={shlex.quote(value)}\n"
        for name, value in os.environ.items()
        if name.upper().startswith(prefixes) and name.isidentifier()
    )
    path = directory / _ENVIRONMENT_FILE_NAME
    write_private_file(path, "".join(lines))
    return path


def _write_credentials(directory: Path) -> Security:
    """Write a new TLS certificate and key to `directory`, and return their Dask `Security`.

    The job scripts then contain only the paths of these files.
    """
    paths = directory / "certificate.pem", directory / _KEY_FILE_NAME
    for path, text in zip(paths, generate_credentials(), strict=True):
        write_private_file(path, text)
    return create_security(*map(str, paths))


def validate_config(config: ClusterConfig) -> None:
    """Raise InputError if an option of `config` is unknown, reserved, missing or invalid."""
    cluster_class = getattr(dask_jobqueue, f"{config.cluster_type.upper()}Cluster")
    configured_classes = (
        dask_jobqueue.core.JobQueueCluster,
        dask_jobqueue.core.Job,
        cluster_class.job_cls,
    )
    allowed_keys = {
        name for cls in configured_classes for name in inspect.signature(cls.__init__).parameters
    } - _RESERVED_OPTIONS
    if invalid_keys := config.options.keys() - allowed_keys:
        key = min(invalid_keys)
        if key in _RESERVED_OPTIONS:
            raise InputError(
                f"{config.path}: options.{key} is reserved, because tevol sets it; remove this key."
            )
        raise InputError(
            f"{config.path}: options.{key} is not an option of {cluster_class.__name__}."
            + format_suggestion(key, allowed_keys)
        )
    build_cluster_options(config)


def build_cluster_options(config: ClusterConfig) -> dict[str, Any]:
    """Return the keyword arguments of the dask-jobqueue cluster, with tevol's defaults added."""
    options = dict(config.options)
    # dask-jobqueue would iterate over the characters of a single string.
    for key in _LIST_OPTIONS & options.keys():
        options[key] = [options[key]] if isinstance(options[key], str) else options[key]
    for key in ("cores", "memory", "walltime"):
        if key not in options:
            raise InputError(
                f"{config.path}: options.{key} is missing; [options] must set `cores`, `memory` "
                "and `walltime` for each job."
            )
    try:
        process_count = options.setdefault("processes", options["cores"])
        has_enough_memory = parse_bytes(options["memory"]) / process_count >= WORKER_MEMORY_BYTES
    except ValueError, TypeError, ZeroDivisionError:
        raise InputError(
            f"{config.path}: options.cores and options.processes must be positive integers, and "
            f'options.memory a size such as "4 GB", got cores={options["cores"]!r}, '
            f"processes={options['processes']!r}, memory={options['memory']!r}."
        ) from None
    if not has_enough_memory:
        raise InputError(
            f"{config.path}: options.memory is {options['memory']} for {process_count} worker "
            f"process(es); each process requires at least {WORKER_MEMORY_BYTES // 10**6} MB."
        )

    def get_setting(name: str) -> Any:
        """Return the option `name` from the cluster file, or else from Dask's jobqueue.yaml."""
        section = options.get("config_name", config.cluster_type)
        return options.get(name, dask.config.get(f"jobqueue.{section}.{name}", None))

    scheduler_options = {"dashboard_address": ANY_LOOPBACK_PORT} | dict(
        get_setting("scheduler_options") or {}
    )
    if not str(scheduler_options["dashboard_address"]).startswith("127.0.0.1:"):
        if "scheduler_options" in options:
            raise InputError(
                f"{config.path}: options.scheduler_options.dashboard_address must be "
                "127.0.0.1:PORT, because the dashboard has no authentication; got "
                f"{scheduler_options['dashboard_address']!r}."
            )
        scheduler_options["dashboard_address"] = ANY_LOOPBACK_PORT
    if not (get_setting("interface") or scheduler_options.keys() & {"host", "interface"}):
        scheduler_options["host"] = _find_reachable_host()

    walltime_seconds = _parse_walltime_seconds(options["walltime"], config)
    if config.cluster_type in ("pbs", "sge"):  # their walltime format has no field for days
        total_minutes, seconds = divmod(walltime_seconds, 60)
        hours, minutes = divmod(total_minutes, 60)
        options["walltime"] = f"{hours:02}:{minutes:02}:{seconds:02}"
    # Workers retire at staggered times before the walltime, so that they can return their tasks.
    margin_seconds = min(walltime_seconds / 4, 120)
    worker_arguments = [
        "--lifetime",
        f"{walltime_seconds - 1.5 * margin_seconds:.0f}s",
        "--lifetime-stagger",
        f"{margin_seconds / 2:.0f}s",
    ]
    worker_arguments += ["--dashboard-address", ANY_LOOPBACK_PORT, "--no-dashboard"]
    return options | {
        "python": options.get("python", shlex.quote(sys.executable)),
        "job_name": options.get("job_name", f"tevol-{os.getpid()}"),
        "worker_extra_args": [*worker_arguments, *(get_setting("worker_extra_args") or [])],
        "job_script_prologue": [*_WORKER_PROLOGUE, *(get_setting("job_script_prologue") or [])],
        "scheduler_options": scheduler_options,
        "silence_logs": logging.CRITICAL,
    }


def _find_reachable_host() -> str:
    """Return the host name, or the IP address if that name resolves to loopback, as on Debian."""
    with contextlib.suppress(OSError):
        hostname = socket.gethostname()
        if not socket.gethostbyname(hostname).startswith("127."):
            return hostname
    return str(get_ip())


def _parse_walltime_seconds(walltime: object, config: ClusterConfig) -> int:
    """Convert `walltime` to seconds. Its format is HH:MM for LSF, and otherwise [D-]HH:MM:SS.

    Shorter forms are rejected, because batch systems disagree on what one or two numbers mean.
    """
    is_lsf = config.cluster_type == "lsf"
    pattern = r"()(\d+):(\d\d)()" if is_lsf else r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)"
    if match := re.fullmatch(pattern, str(walltime)):
        days, hours, minutes, seconds = (int(group or 0) for group in match.groups())
        total_seconds = ((days * 24 + hours) * 60 + minutes) * 60 + seconds
        if total_seconds >= 60:
            return total_seconds
    expected_format = "HH:MM" if is_lsf else "HH:MM:SS"
    raise InputError(
        f"{config.path}: options.walltime is {walltime}; expected a duration of at least one "
        f'minute in the format "{expected_format}".'
    )


@contextlib.contextmanager
def _create_job_directory(config: ClusterConfig) -> Iterator[Path]:
    """Create a directory for the workers' keys and logs, on a file system that the nodes share.

    On exit the directory is removed, unless an error message refers to a log in it. The key and the
    environment file are always deleted.
    """
    parent_directory = (
        Path(config.options.get("shared_temp_directory", "~/.cache/tevol")).expanduser().absolute()
    )
    # dask-jobqueue inserts this path into the job script without quoting it.
    if shlex.quote(str(parent_directory)) != str(parent_directory):
        raise InputError(
            f"{config.path}: the path {parent_directory} cannot be used in a job script; set "
            "options.shared_temp_directory to a shared directory whose path needs no shell quoting."
        )
    try:
        parent_directory.mkdir(parents=True, exist_ok=True)
        job_directory = Path(tempfile.mkdtemp(prefix="jobs-", dir=parent_directory))
    except OSError as error:
        raise InputError(
            f"{config.path}: cannot create a job directory in {parent_directory}: "
            f"{error.strerror}. Set options.shared_temp_directory to a writable shared directory."
        ) from None
    should_keep_logs = False
    try:
        yield job_directory
    except JobLogError:
        should_keep_logs = True
        raise
    finally:
        for file_name in (_KEY_FILE_NAME, _ENVIRONMENT_FILE_NAME):
            (job_directory / file_name).unlink(missing_ok=True)
        if not should_keep_logs:
            shutil.rmtree(job_directory, ignore_errors=True)
