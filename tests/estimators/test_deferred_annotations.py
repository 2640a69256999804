"""Test pickling and digests of user code whose annotations are evaluated lazily (PEP 649)."""

import runpy
import subprocess
import sys

import pytest

from tevol.estimators.user_defined import compute_code_digest, pickle_by_value

# `Data` is undefined at run time, so evaluating an annotation that names it raises NameError.
SOURCE_HEADER = """
import abc, dataclasses, functools, typing
if typing.TYPE_CHECKING:
    from missing_module import Data
"""
ESTIMATOR_SOURCES = {
    "function": """
def estimate(data: Data, *, depth: int = 1) -> Data:
    return estimate(data, depth=0) if depth else data * SCALE
""",
    "decorated": """
def decorate(function):
    @functools.wraps(function)
    def wrapper(data):
        return function(data)
    return wrapper
@decorate
@functools.cache
def estimate(data: Data):
    return data * SCALE
""",
    "abstract base class": """
class Estimator(abc.ABC):
    scale: float = SCALE
    def __call__(self, data: Data) -> Data:
        return data * self.scale
estimate = Estimator()
""",
    "dataclass": """
@dataclasses.dataclass(frozen=True)
class Estimator(abc.ABC):
    scale: float = SCALE
    prior: Data | None = None
    def __call__(self, data: Data):
        return data * self.scale
estimate = Estimator()
""",
    "named tuple": """
class Settings(typing.NamedTuple):
    scale: float = SCALE
    prior: Data = None
def estimate(data):
    return data * Settings().scale
""",
    "callable wrapper": """
class Wrapper:
    def __init__(self, function):
        functools.update_wrapper(self, function)
    def __call__(self, data):
        return self.__wrapped__(data)
@Wrapper
def estimate(data: Data):
    return data * SCALE
""",
}


@pytest.fixture(params=ESTIMATOR_SOURCES)
def load_estimator(request, tmp_path):
    """Return a function that loads one of `ESTIMATOR_SOURCES`, with SCALE replaced by `scale`."""

    def load_estimator(scale, blank_line_count=0):
        source = "\n" * blank_line_count + SOURCE_HEADER + ESTIMATOR_SOURCES[request.param]
        path = tmp_path / f"estimator_{scale}_{blank_line_count}.py"
        path.write_text(source.replace("SCALE", str(scale)))
        return runpy.run_path(str(path))["estimate"]

    return load_estimator


def test_code_digest_depends_on_constants_and_not_on_line_numbers(load_estimator):
    digest = compute_code_digest(load_estimator(3))
    assert digest == compute_code_digest(load_estimator(3, blank_line_count=5))
    assert digest != compute_code_digest(load_estimator(4))


def test_pickled_estimator_runs_in_another_process(load_estimator):
    command = [sys.executable, "-c", "import pickle, sys; print(pickle.load(sys.stdin.buffer)(2))"]
    assert int(subprocess.check_output(command, input=pickle_by_value(load_estimator(3)))) == 6
