#!/usr/bin/env python3
"""Install tevol into .venv in this file's directory, then run the example sweep or the tests."""

import os
import subprocess
import sys
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).absolute().parent
VENV_DIRECTORY = PROJECT_DIRECTORY / ".venv"
VENV_PYTHON = VENV_DIRECTORY / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
USAGE = "Usage: python3 quickstart.py example | test [PYTEST OPTIONS]"
# There are only two pytest processes, because each starts Dask workers. The user's options follow
# these, and so override them.
PYTEST_OPTIONS = ["--numprocesses=2", "--dist=loadfile", "-m", "not very_slow"]


def run_python(*arguments: str | Path, **options: object) -> None:
    """Run `VENV_PYTHON` with `arguments`, and exit with its exit code if that is not 0."""
    if exit_code := subprocess.call([VENV_PYTHON, *arguments], cwd=PROJECT_DIRECTORY, **options):
        sys.exit(exit_code)


def get_minor_version(interpreter: str | Path) -> str:
    """Return a version such as "3.14", or "" if `interpreter` does not run."""
    command = [interpreter, "-c", "import sys; print('%d.%d' % sys.version_info[:2])"]
    try:
        result = subprocess.run(command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True)
    except OSError:
        return ""
    return result.stdout.strip()


def find_interpreter() -> str:
    """Return the Python of .python-version if it is installed, or else the running interpreter.

    That version is preferred because gemmi has no wheel for the other supported versions.
    """
    preferred_version = (PROJECT_DIRECTORY / ".python-version").read_text().strip()
    for interpreter in (sys.executable, f"python{preferred_version}"):
        if get_minor_version(interpreter) == preferred_version:
            return interpreter
    if sys.version_info < (3, 14):  # noqa: UP036 - this file runs before pip checks the version
        sys.exit(f"tevol needs Python 3.14 or later, and this is {sys.version.split()[0]}.")
    return sys.executable


def install_package() -> None:
    """Install tevol into `VENV_DIRECTORY`, unless it was installed from this pyproject.toml."""
    pyproject_bytes = (PROJECT_DIRECTORY / "pyproject.toml").read_bytes()
    marker_path = VENV_DIRECTORY / "pyproject.toml"
    if marker_path.exists() and marker_path.read_bytes() == pyproject_bytes:
        return
    interpreter = find_interpreter()
    print("Installing tevol into .venv; this takes a minute or two, once.", file=sys.stderr)
    # Packages that were installed for another Python version cannot be used.
    is_same_version = get_minor_version(VENV_PYTHON) == get_minor_version(interpreter)
    venv_options = [] if is_same_version else ["--clear"]
    venv_command = [interpreter, "-m", "venv", *venv_options, VENV_DIRECTORY]
    if exit_code := subprocess.call(venv_command, cwd=PROJECT_DIRECTORY):
        sys.exit(exit_code)
    # Without --prefer-binary, pip compiles a new release that has no wheel for this platform, even
    # if an older release has one.
    pip_options = ["--prefer-binary", "--quiet", "--disable-pip-version-check"]
    pip_command = [VENV_PYTHON, "-m", "pip", "install", *pip_options, "-e", ".[test]"]
    result = subprocess.run(
        pip_command, cwd=PROJECT_DIRECTORY, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:  # pip's output is only useful after a failure
        sys.exit(f"{result.stdout}{result.stderr}pip could not install tevol.")
    marker_path.write_bytes(pyproject_bytes)


def run_example() -> None:
    """Run the sweep in example/sweep.toml, which is created first if it does not exist."""
    spec_path = PROJECT_DIRECTORY / "example" / "sweep.toml"
    if not spec_path.exists():
        spec_path.parent.mkdir(exist_ok=True)
        with spec_path.open("w") as file:
            run_python("-m", "tevol", "example", stdout=file)
    run_python("-m", "tevol", "run", "example/sweep.toml", "example/sweep.zarr")
    activate_command = (
        ".venv\\Scripts\\activate" if os.name == "nt" else "source .venv/bin/activate"
    )
    print(
        f"\nNext: {activate_command}; tevol report example/sweep.zarr -o sweep.html",
        file=sys.stderr,
    )


def main() -> None:
    if sys.argv[1:] != ["example"] and sys.argv[1:2] != ["test"]:
        sys.exit(USAGE)
    install_package()
    if sys.argv[1] == "example":
        run_example()
    else:
        # The test processes already use every core, and busy-waiting BLAS threads would slow them.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        run_python("-m", "pytest", *PYTEST_OPTIONS, *sys.argv[2:])


if __name__ == "__main__":
    main()
