"""User-defined estimators: load them, snapshot their code, and validate their results.

A user's code is pickled by value, so that it runs on workers that do not have its files. A digest
of the code detects when it has changed, and keys its saved fits.
"""

import annotationlib
import contextlib
import dis
import functools
import hashlib
import importlib
import inspect
import io
import sys
import sysconfig
import threading
import traceback
import types
import uuid
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import xarray as xr

from tevol.alphabet import ALPHABET_SIZE, AMINO_ACIDS, Floats
from tevol.cancellation import call_abandoning_on_cancel
from tevol.errors import InputError, format_suggestion
from tevol.estimators.base import Estimator
from tevol.estimators.data import ContactData, EstimatorError
from tevol.estimators.estimate import Estimate

_REGISTRY_LOCK = threading.Lock()  # guards cloudpickle's global registry of modules
_DYNAMIC_LOOKUP_BUILTINS = {"globals", "eval", "exec"}
_MAX_TRACKED_PICKLE_BYTES = 10**6  # a larger function is not checked for changes at each call


def pickle_by_value(function: Any) -> bytes:
    """Pickle `function` with the user's modules, which cloudpickle would pickle by reference."""
    buffer = io.BytesIO()
    with _REGISTRY_LOCK, contextlib.ExitStack() as stack:
        registered_names = cloudpickle.list_registry_pickle_by_value()
        for module_name, module in list(sys.modules.items()):
            filename = inspect.getattr_static(module, "__file__", None)
            is_source_module = (
                str(filename).endswith(".py") and module.__name__ == module_name != "__main__"
            )
            if is_source_module and module_name not in registered_names and is_user_file(filename):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _UserCodePickler(buffer).dump(function)
    return buffer.getvalue()


def compute_code_digest(function: Any) -> bytes:
    """Hash the code of `function`, all user code that it refers to, and the values they use."""
    buffer = io.BytesIO()
    _DigestPickler(buffer, function).dump(function)
    return hashlib.sha256(buffer.getvalue()).digest()


@functools.cache
def is_user_file(filename: str | None) -> bool:
    """Test whether `filename` is outside the standard library, tevol and installed packages."""
    path = Path(filename or "<none>")
    return not (
        path.name.startswith(("<frozen", "<none"))
        or {"site-packages", "dist-packages"} & {*path.parts}
        or path.is_relative_to(sysconfig.get_path("stdlib"))
        or path.is_relative_to(Path(__file__).parent.parent)
    )


class _UserCodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """A cloudpickle pickler that also handles caches and annotations that cannot be evaluated."""

    def reducer_override(self, value: Any) -> Any:
        """Reduce `value`, recreating any cache empty.

        By default, an `lru_cache` is pickled by reference, and a `cached_property` may hold a lock.
        """
        if isinstance(value, functools._lru_cache_wrapper):
            return _wrap_with_lru_cache, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, functools.cached_property):
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        if isinstance(value, annotationlib.ForwardRef):  # it refers to its module's globals
            return str, (value.__forward_arg__,)
        try:
            return super().reducer_override(value)
        except NameError:  # cloudpickle evaluated an annotation, such as a TYPE_CHECKING import
            if not isinstance(value, types.FunctionType):
                raise
            return super().reducer_override(_copy_function_with_string_annotations(value))


def _copy_function_with_string_annotations(function: types.FunctionType) -> types.FunctionType:
    """Return a copy of `function` whose annotations are unevaluated source strings."""
    function_copy = types.FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
        function.__kwdefaults__,
    )
    function_copy.__module__ = function.__module__
    function_copy.__qualname__ = function.__qualname__
    function_copy.__doc__ = function.__doc__
    function_copy.__annotations__ = annotationlib.get_annotations(
        function, format=annotationlib.Format.STRING
    )
    vars(function_copy).update(vars(function))
    return function_copy


def _wrap_with_lru_cache(function: Any, cache_parameters: dict[str, Any]) -> Any:
    """Wrap `function` in an empty `lru_cache`; called when a cached function is unpickled."""
    return functools.lru_cache(**cache_parameters)(function)


class _DigestPickler(_UserCodePickler):
    """A pickler whose output depends on the code's behaviour, not on its process or location."""

    def __init__(self, file: io.BytesIO, function: Any) -> None:
        super().__init__(file)
        self._visited_ids = set[int]()
        # The package that defines `function` counts as user code, even if it is installed.
        self._user_packages = {_get_package_name(getattr(function, "func", function)), "__main__"}
        self._user_packages -= sys.stdlib_module_names - {"__main__"}

    def persistent_id(self, value: Any) -> Any:
        """Return a reproducible substitute for `value`, or None to pickle it normally."""
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, types.CodeType):
            return value.co_code, value.co_consts, value.co_names
        if not isinstance(value, types.FunctionType | type | types.ModuleType):
            # Unwrap a library's decorators, because numba's would pickle a random id.
            is_wrapper = callable(value) and not self._is_user_defined(type(value))
            return [value.__wrapped__] if is_wrapper and hasattr(value, "__wrapped__") else None
        if id(value) in self._visited_ids or not self._is_user_defined(value):
            return value.__name__
        self._visited_ids.add(id(value))
        if isinstance(value, types.FunctionType):
            references = list(_iter_referenced_objects(value.__code__, value.__globals__))
            closure_values = [
                closure_cell.cell_contents for closure_cell in value.__closure__ or ()
            ]
            defaults = value.__defaults__, value.__kwdefaults__
            return value.__code__, defaults, closure_values, references, vars(value)
        members = {
            member_name: member
            for member_name, member in vars(value).items()
            if callable(member) or not member_name.startswith("__")
        }
        # The function that evaluates annotations closes over the whole class namespace, which
        # includes the class's line number.
        for member_name in ("_abc_impl", "__annotate_func__", "__annotate__"):
            members.pop(member_name, None)
        return members, getattr(value, "__bases__", ())

    def _is_user_defined(self, value: Any) -> bool:
        """Test whether `value` comes from the user's code; True if its module is unknown."""
        module = inspect.getmodule(value)
        if module is None or _get_package_name(value) in self._user_packages:
            return True
        return is_user_file(vars(module).get("__file__"))


def _get_package_name(value: Any) -> str:
    """Return the top-level package of the module `value`, or of the module that defines it."""
    module_name = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", "")
    return str(module_name).partition(".")[0]


def _iter_referenced_objects(code: types.CodeType, namespace: dict[str, Any]) -> Iterator[Any]:
    """Yield the globals in `namespace` and the modules that `code` or its nested code uses."""
    if _DYNAMIC_LOOKUP_BUILTINS & {*code.co_names}:
        yield {name: value for name, value in namespace.items() if not name.startswith("__")}
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield namespace.get(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError, ValueError):
                yield importlib.import_module(instruction.argval)
        elif isinstance(instruction.argval, types.CodeType):
            yield from _iter_referenced_objects(instruction.argval, namespace)


def create_user_estimator(source: Any) -> Estimator:
    """Create an `Estimator` from `source`, which is a callable, FILE.py:NAME or MODULE:NAME."""
    function = load_user_object(source, "estimator") if isinstance(source, str) else source
    if isinstance(function, type):
        class_name = function.__name__
        raise InputError(
            f"The estimator {class_name} is a class; pass an instance, such as {class_name}()."
        )
    if not callable(function):
        raise InputError(
            "estimator must be a name, or a callable that takes a ContactData, got "
            f"{function!r:.60}."
        )
    unwrapped_function = function.func if isinstance(function, functools.partial) else function
    estimator_name = getattr(function, "name", None) or getattr(
        unwrapped_function, "__name__", None
    )
    if estimator_name in (None, "<lambda>") or unwrapped_function is not function:
        # For a lambda, partial or unnamed callable, prefer the NAME part of a string `source`.
        estimator_name = source.rpartition(":")[2] if isinstance(source, str) else estimator_name
    estimator_name = " ".join(
        str(estimator_name or type(unwrapped_function).__name__).strip("<>").split()
    )
    wrapper = _UserEstimator(function)
    return Estimator(estimator_name, wrapper, has_stderr=True, get_code_digest=wrapper.get_digest)


def load_user_object(reference: str, role: str) -> Any:
    """Load `reference`, FILE.py:NAME or MODULE:NAME. Errors name its `role`, such as "metric"."""
    location, _, attribute_name = reference.rpartition(":")
    path = Path(location).expanduser().absolute()
    is_file = path.suffix.casefold() == ".py"
    if is_file and not path.is_file():
        raise InputError(f"Cannot load the {role} {reference}: there is no file {location}.")
    import_directory = str(path.parent if is_file else Path.cwd())
    if import_directory not in sys.path:
        sys.path.append(import_directory)  # so that it can import its sibling modules
    try:
        if is_file:
            # Execute the file at each call, as it may have been edited. The prefix keeps it from
            # shadowing another module.
            module = types.ModuleType(f"estimator_in_{path.stem}")
            module.__file__ = str(path)
            sys.modules[module.__name__] = module
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        else:
            module = importlib.import_module(location)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"Cannot load the {role} {reference}: {describe_exception(error)}"
        ) from error
    if not hasattr(module, attribute_name):
        callable_names = [key for key, value in vars(module).items() if callable(value)]
        raise InputError(
            f"Cannot load the {role} {reference}: {location} has no attribute {attribute_name!r}."
            f"{format_suggestion(attribute_name, callable_names)}"
        )
    return getattr(module, attribute_name)


def describe_exception(error: BaseException) -> str:
    """Return the type and message of `error`, with its innermost location in the user's code."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [frame for frame in frames if is_user_file(frame.filename)]
    source_location = ""
    if user_frames:
        source_location = f" (in {user_frames[-1].name}, at line {user_frames[-1].lineno})"
    return f"{type(error).__name__}: {str(error).rstrip('.')}{source_location}."


class UserFunction:
    """A snapshot of a user's function, which behaves the same whenever and wherever it is run.

    In this process the original object is called, so that the user can observe its side effects.
    Once the user modifies it, and always on workers, a copy from the snapshot is called instead.
    """

    def __init__(self, function: Any) -> None:
        self._original = function
        self._active_call_count = 0
        self._lock = threading.Lock()
        self._pickled = b""
        self._digest = b""
        self._pickle_error = ""
        try:
            # Assigned together, so that both stay empty if either call fails.
            self._pickled, self._digest = pickle_by_value(function), compute_code_digest(function)
        except Exception as error:  # noqa: BLE001 - such a function can still run on threads
            self._pickle_error = f"the function cannot be pickled ({error})"
        self._digest_after_last_call = self._digest
        if len(self._pickled) > _MAX_TRACKED_PICKLE_BYTES:
            self._original = None

    def __getstate__(self) -> dict[str, Any]:
        # Dask derives task keys from pickles, so two unpicklable functions must still differ.
        pickled = self._pickled or uuid.uuid4().bytes
        return {"_original": None, "_pickled": pickled, "_pickle_error": self._pickle_error}

    @functools.cached_property
    def _unpickled_function(self) -> Any:
        """The function restored from its pickle. Raises `EstimatorError` if pickling failed."""
        if self._pickle_error:
            raise EstimatorError(f"{self._pickle_error}, and so cannot be sent to a worker.")
        return cloudpickle.loads(self._pickled)

    def _compute_current_digest(self) -> bytes:
        """Return the code digest of the original function now, or b"" if hashing fails."""
        with contextlib.suppress(Exception):
            return compute_code_digest(self._original)
        return b""

    def call_function(self, *arguments: Any) -> Any:
        """Call the original function, or the pickled snapshot if the original has been modified."""
        original = self._original
        if original is None or not self._digest:
            return (
                self._unpickled_function(*arguments) if original is None else original(*arguments)
            )
        with self._lock:
            if (
                not self._active_call_count
                and self._compute_current_digest() != self._digest_after_last_call
            ):
                self._original = None
            original = self._original
            self._active_call_count += 1
        try:
            return (
                self._unpickled_function(*arguments) if original is None else original(*arguments)
            )
        finally:
            with self._lock:
                self._active_call_count -= 1
                if not self._active_call_count:
                    self._digest_after_last_call = self._compute_current_digest()


class _UserEstimator(UserFunction):
    """A user's estimator, whose result is validated."""

    def __call__(self, data: ContactData) -> Estimate:
        try:
            data_copy = replace(data, counts=data.counts.copy())
            result = call_abandoning_on_cancel(lambda: self.call_function(data_copy))
        except InputError:
            raise  # it comes from reading the data, not from the user's code
        except (Exception, SystemExit) as error:
            raise EstimatorError(f"the function raised {describe_exception(error)}") from error
        if not isinstance(result, Estimate):
            result = Estimate(result)
        if not result.converged and result.epsilon is None:
            return Estimate(data.counts * np.nan, converged=False)
        stderr = None if result.stderr is None else self._convert_matrix(result.stderr, "a stderr")
        if stderr is not None and (stderr < 0).any():
            raise EstimatorError(
                f"the function returned a negative stderr ({np.nanmin(stderr):.6g}); expected "
                "values >= 0."
            )
        epsilon = self._convert_matrix(result.epsilon, "a matrix")
        return Estimate(epsilon, stderr, bool(result.converged))

    def _convert_matrix(self, matrix: Any, description: str) -> Floats:
        """Convert `matrix` to a symmetric 20 x 20 array. Errors refer to it by `description`."""
        if isinstance(matrix, xr.DataArray) and matrix.ndim == 2:
            matrix = matrix.to_pandas()
        if isinstance(matrix, pd.DataFrame) and (
            {*matrix.index} == {*matrix.columns} == {*AMINO_ACIDS}
        ):
            matrix = matrix.loc[list(AMINO_ACIDS), list(AMINO_ACIDS)]
        try:
            float_matrix: Floats = np.ma.array(matrix, float, copy=True).filled(np.nan)
        except TypeError, ValueError:
            float_matrix = np.array(np.nan)
        if float_matrix.shape != (ALPHABET_SIZE, ALPHABET_SIZE):
            if float_matrix.ndim:
                actual_description = f"{description} of shape {float_matrix.shape}"
            else:
                actual_description = f"{matrix!r:.40} as {description}"
            raise EstimatorError(
                f"the function returned {actual_description}; expected 20 x 20 numbers."
            )
        finite_matrix = np.where(np.isfinite(float_matrix), float_matrix, 0)
        asymmetry = np.abs(finite_matrix - finite_matrix.T)
        if asymmetry.max() > 1e-5 * np.abs(finite_matrix).max():
            a, b = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
            raise EstimatorError(
                f"the function returned {description} that is not symmetric: "
                f"{AMINO_ACIDS[a]}-{AMINO_ACIDS[b]} is {float_matrix[a, b]:.6g} but "
                f"{AMINO_ACIDS[b]}-{AMINO_ACIDS[a]} is {float_matrix[b, a]:.6g}."
            )
        return float_matrix

    def get_digest(self) -> bytes:
        """Return the digest of the code, or raise `InputError` if pickling failed."""
        if not self._digest:
            raise InputError(
                f"The estimator's fits cannot be saved: {self._pickle_error}, so changes to its "
                "code cannot be detected. Omit the `save` argument, or make the function picklable."
            )
        return self._digest
