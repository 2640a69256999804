"""Write cluster configuration files for batch systems that run on the loopback interface."""

import json


def write_cluster_config(directory, jobs=2, kind="slurm", **option_overrides):
    """Write `directory`/cluster.toml, and return its path.

    `jobs` and `kind` are the file's top-level keys. `option_overrides` update its [options] table.
    """
    default_options = {
        "cores": 1,
        "memory": "1 GB",
        "walltime": "00:10:00",
        "shared_temp_directory": str(directory),
    }
    options = default_options | option_overrides
    option_lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in options.items())
    loopback_lines = (
        'scheduler_options = { host = "127.0.0.1" }\nworker_extra_args = ["--host", "127.0.0.1"]\n'
    )
    config_path = directory / "cluster.toml"
    config_path.write_text(
        f'kind = "{kind}"\njobs = {jobs}\n[options]\n{loopback_lines}{option_lines}'
    )
    return config_path
