"""This module creates the input files that the manual's examples assume to exist.

It registers the files of the README. Each module `files_*.py` registers more.
"""

import contextlib
import shutil
from pathlib import Path

import tevol

EXAMPLE_WRITERS = {}  # file name -> (writer function, names of the files that it reads)
README_GRID = {
    "matrix": ["gaussian:1", "MJ2"],
    "T_evol": [30, 50, 80],
    "length": [27, 80],
    "conformation": [0, 1],
    "N_seq": [100, 10000],
}


def register_example(name, *, dependencies=()):
    """Return a decorator that registers a function as the writer of the file or directory `name`.

    The function writes in the working directory, which has the examples named in `dependencies`.
    """

    def register_writer(writer):
        assert name not in EXAMPLE_WRITERS, f"{name} already has a writer"
        EXAMPLE_WRITERS[name] = writer, dependencies
        return writer

    return register_writer


def copy_example(name, cache_directory, output_directory):
    """Copy the example `name` to `output_directory`, creating it once in `cache_directory`."""
    writer, dependencies = EXAMPLE_WRITERS[name]
    build_directory = cache_directory / name
    cached_path = build_directory / name
    if not cached_path.exists():
        build_directory.mkdir(exist_ok=True)
        for dependency in dependencies:
            copy_example(dependency, cache_directory, build_directory)
        with contextlib.chdir(build_directory):
            writer()
    if cached_path.is_dir():
        shutil.copytree(cached_path, output_directory / name)
    else:
        shutil.copy(cached_path, output_directory / name)


@register_example("sweep.toml")
def write_readme_spec():
    axes = "".join(f"{axis} = {values}\n" for axis, values in README_GRID.items())
    Path("sweep.toml").write_text(f"seed = 1\n\n[grid]\n{axes}")


@register_example("sweep.zarr", dependencies=["sweep.toml"])
def run_readme_sweep():
    tevol.run("sweep.toml", "sweep.zarr", progress=False)
