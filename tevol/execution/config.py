"""Read a cluster file, which selects a Dask launcher and the options to pass to it."""

import importlib.util
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tevol.errors import InputError, format_suggestion
from tevol.io.toml import read_toml

MAX_WORKER_COUNT = 10_000
WORKER_MEMORY_BYTES = 500_000_000
# A worker holds no data that it could spill to disk, so it would never resume after a memory pause.
NO_MEMORY_PAUSE_ENVIRONMENT = {"DASK_DISTRIBUTED__WORKER__MEMORY__PAUSE": "False"}
# For each cluster type: its module in this package, which is also the name of its pip extra, and
# the package that the module imports.
_LAUNCHERS = {
    **dict.fromkeys(["slurm", "pbs", "sge", "lsf"], ("jobqueue", "dask_jobqueue")),
    "gateway": ("gateway", "dask_gateway"),
    "kubernetes": ("kubernetes", "dask_kubernetes"),
}


@dataclass(frozen=True)
class ClusterConfig:
    """The contents of a cluster file."""

    path: str
    cluster_type: str  # the file's `kind`
    size: int  # the number of concurrent jobs on a batch system, and otherwise of workers
    options: dict[str, Any]

    @property
    def launcher_name(self) -> str:
        return _LAUNCHERS[self.cluster_type][0]

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str]) -> ClusterConfig:
        """Read a cluster file and validate its top-level keys. The launcher checks `options`."""
        config_path = os.fspath(path)
        document = read_toml(Path(config_path).expanduser(), config_path)
        cluster_type = str(document.get("kind", "missing")).casefold()
        if cluster_type not in _LAUNCHERS:
            raise InputError(
                f"{config_path}: `kind` must be one of {', '.join(_LAUNCHERS)}, got "
                f"{repr(cluster_type) if 'kind' in document else 'no value'}."
                + format_suggestion(cluster_type, _LAUNCHERS)
            )
        extra_name, package_name = _LAUNCHERS[cluster_type]
        size_key = "jobs" if extra_name == "jobqueue" else "workers"
        if unknown_keys := document.keys() - {"kind", size_key, "options"}:
            raise InputError(
                f"{config_path}: unrecognized key {min(unknown_keys)!r}. The top-level keys are "
                f"`kind` and `{size_key}`; the launcher's settings go under [options]."
            )
        size = document.get(size_key, "missing")
        options = document.get("options", {})
        if type(size) is not int or not 1 <= size <= MAX_WORKER_COUNT:
            raise InputError(
                f"{config_path}: the key {size_key} is {size}; expected an integer from 1 to "
                f"{MAX_WORKER_COUNT:,}."
            )
        if not isinstance(options, dict):
            raise InputError(
                f"{config_path}: `options` must be a table with the header [options], got a "
                f"value of type {type(options).__name__}."
            )
        if importlib.util.find_spec(package_name) is None:
            raise InputError(
                f"{config_path}: kind={cluster_type!r} requires the package {package_name}; in "
                f"tevol's source directory, run pip install '.[{extra_name}]'."
            )
        return cls(config_path, cluster_type, size, options)
