"""Test the disk cache of compiled kernels, in subprocesses.

Most tests use a minimal `tevol` package with copies of jit.py and cache.py, which compiles quickly.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tevol.kernels
from tevol.kernels.cache import MAX_CACHED_VERSIONS

pytestmark = pytest.mark.slow

CALLEE_SOURCE = """
from constants import FACTOR
from tevol.kernels.jit import inline_kernel

@inline_kernel
def scale_value(x):
    return FACTOR * x
"""
CALLER_SOURCE = """
from tevol.kernels.callee import scale_value
from tevol.kernels.jit import kernel

@kernel
def scale_and_add(x):
    return scale_value(x) + 1

@kernel
def get_field_a(pair):
    return pair.a
"""
PROGRAM_TEMPLATE = """
from collections import namedtuple
from tevol.kernels.caller import get_field_a, scale_and_add
values = [{expression}]
has_cache_miss = scale_and_add.stats.cache_misses or get_field_a.stats.cache_misses
print(*values, "compiled" if has_cache_miss else "loaded")
"""
DEFAULT_EXPRESSION = "scale_and_add(10)"


class MinimalPackage:
    """This package in `root` has two kernels, which use a constant from outside the package."""

    def __init__(self, root):
        self.root = root
        self.cache_directory = root / "cache"
        self.kernel_directory = root / "tevol/kernels"
        self.kernel_directory.mkdir(parents=True)
        (root / "tevol/__init__.py").touch()
        for file_name in ("__init__.py", "jit.py", "cache.py"):
            shutil.copy(Path(tevol.kernels.__file__).with_name(file_name), self.kernel_directory)
        (self.kernel_directory / "callee.py").write_text(CALLEE_SOURCE)
        (self.kernel_directory / "caller.py").write_text(CALLER_SOURCE)
        (root / "constants.py").write_text("FACTOR = 2")

    def start_program(self, expression=DEFAULT_EXPRESSION, **environment_overrides):
        """Start a process that prints the value of `expression`, then "compiled" or "loaded"."""
        return subprocess.Popen(
            [sys.executable, "-B", "-c", PROGRAM_TEMPLATE.format(expression=expression)],
            cwd=self.root,
            env=os.environ | {"TEVOL_CACHE": str(self.cache_directory)} | environment_overrides,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run_program(self, expression=DEFAULT_EXPRESSION, **environment_overrides):
        """Call `start_program`, wait for the process to exit, and return its output."""
        return self.start_program(expression, **environment_overrides).communicate()[0].strip()

    def list_cache_files(self):
        return sorted(self.cache_directory.glob("*/*"))


@pytest.fixture
def package(tmp_path):
    return MinimalPackage(tmp_path)


@pytest.fixture
def cached_package(package):
    """Return a package whose cache already holds the kernel of DEFAULT_EXPRESSION."""
    assert package.run_program() == "21 compiled"
    return package


@pytest.mark.very_slow
def test_editing_a_callee_or_constant_invalidates_the_cache(cached_package):
    assert cached_package.run_program() == "21 loaded"
    (cached_package.root / "constants.py").write_text("FACTOR = 3")
    assert cached_package.run_program() == "31 compiled"
    edited_source = CALLEE_SOURCE.replace("* x", "* x * x")
    (cached_package.kernel_directory / "callee.py").write_text(edited_source)
    assert cached_package.run_program() == "301 compiled"


def test_kernel_is_not_cached_if_the_source_changes_after_import(package):
    expression = "open('tevol/kernels/new.py', 'w').close() or scale_and_add(10)"
    assert package.run_program(expression) == "21 compiled"
    assert not package.list_cache_files()


@pytest.mark.very_slow
def test_cache_key_distinguishes_named_tuples_by_their_fields(package):
    assert package.run_program("get_field_a(namedtuple('Pair', 'a b')(1, 2))") == "1 compiled"
    assert package.run_program("get_field_a(namedtuple('Pair', 'b a')(1, 2))") == "2 compiled"


@pytest.mark.very_slow
def test_corrupt_cache_file_is_replaced(cached_package):
    [cache_path] = cached_package.list_cache_files()
    original_bytes = cache_path.read_bytes()
    truncated_bytes = original_bytes[: len(original_bytes) // 2]
    bit_flipped_bytes = bytearray(original_bytes)
    bit_flipped_bytes[original_bytes.index(b"\x7fELF") + 70] ^= 1  # in the machine code
    for corrupt_bytes in (truncated_bytes, bit_flipped_bytes):
        cache_path.write_bytes(corrupt_bytes)
        assert cached_package.run_program() == "21 compiled"
    assert cached_package.run_program() == "21 loaded"


@pytest.mark.very_slow
def test_concurrent_processes_cache_each_signature_separately(package):
    expected_by_expression = {
        "scale_and_add(10)": "21",
        "scale_and_add(0.25)": "1.5",
        "scale_and_add(1j)": "(1+2j)",
    }
    processes = [package.start_program(expression) for expression in 2 * [*expected_by_expression]]
    printed_values = [process.communicate()[0].split()[0] for process in processes]
    assert printed_values == 2 * [*expected_by_expression.values()]
    combined_expression = ", ".join(expected_by_expression)
    assert package.run_program(combined_expression) == "21 1.5 (1+2j) loaded"

    # A cache file that holds the code of another signature must not be loaded.
    source_path, destination_path, _ = package.list_cache_files()
    shutil.copy(source_path, destination_path)
    assert package.run_program(combined_expression) == "21 1.5 (1+2j) compiled"


def test_cpu_targets_have_separate_entries_in_one_cache_directory(cached_package):
    assert cached_package.run_program(NUMBA_CPU_NAME="generic") == "21 compiled"
    assert cached_package.run_program(NUMBA_CPU_NAME="generic") == "21 loaded"
    assert cached_package.run_program() == "21 loaded"


@pytest.mark.very_slow
def test_world_writable_cache_file_or_directory_is_not_loaded(cached_package):
    [cache_path] = cached_package.list_cache_files()
    for path in (cache_path, cache_path.parent):
        path.chmod(0o777)
        assert cached_package.run_program() == "21 compiled"


@pytest.mark.very_slow
def test_kernels_run_when_the_cache_is_not_writable(cached_package):
    invalid_directory = cached_package.root / "constants.py/cache"  # its parent is a regular file
    assert cached_package.run_program(TEVOL_CACHE=str(invalid_directory)) == "21 compiled"
    [cache_path] = cached_package.list_cache_files()
    cache_path.parent.chmod(0o500)
    assert cached_package.run_program() == "21 loaded"
    assert cached_package.run_program("scale_and_add(0.25)") == "1.5 compiled"
    cache_path.parent.chmod(0o700)


def test_cache_defaults_to_the_home_directory_unless_disabled(package):
    home_environment = {"HOME": str(package.root / "home"), "XDG_CACHE_HOME": ""}
    assert package.run_program(TEVOL_CACHE="off", **home_environment) == "21 compiled"
    assert not list(package.root.rglob("kernels-*"))
    package.run_program(TEVOL_CACHE="", **home_environment)
    assert list(package.root.glob("home/.cache/tevol/kernels-*/*"))


def test_cache_evicts_only_the_oldest_version_directories(package):
    unrelated_directory = package.cache_directory / "unrelated"
    version_directories = [package.cache_directory / f"kernels-{i:016}" for i in range(12)]
    directories = [unrelated_directory, *version_directories]
    for timestamp, directory in enumerate(directories):
        directory.mkdir(parents=True)
        os.utime(directory, (timestamp, timestamp))
    package.run_program()
    # The directory of the current version counts toward MAX_CACHED_VERSIONS.
    expected_directories = [unrelated_directory, *version_directories[1 - MAX_CACHED_VERSIONS :]]
    assert [directory for directory in directories if directory.exists()] == expected_directories


@pytest.mark.very_slow
def test_second_process_reproduces_sample_and_invert_without_compiling(tmp_path):
    program = """
import tevol
from numba.core import event
with event.install_recorder("numba:compile") as compilations:
    cell = tevol.sample("MJ2", length=27, T_evol=50, N_seq=500, composition="natural")
    print(float(tevol.invert(cell).epsilon.std()), bool(compilations.buffer))
"""
    environment = os.environ | {"TEVOL_CACHE": str(tmp_path)}
    first_output, second_output = (
        subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
        for _ in range(2)
    )
    assert first_output.endswith("True\n")
    assert second_output == first_output.replace("True", "False")
