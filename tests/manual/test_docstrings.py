"""Check every public docstring against its signature, and run its examples.

Each docstring's examples run in an empty directory, with `tevol`, `np`, `xr` and `pd` imported. A
file of `EXAMPLE_FILES` is copied there if they name it, unless they call the function that creates
it. To check one name: `pytest tests/manual/test_docstrings.py -k plot.trend`.
"""

import collections
import dataclasses
import doctest
import functools
import inspect
import re
import subprocess
import sys
import warnings
from pathlib import Path

import files_proteins  # noqa: F401 (the import registers the example structures)
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from example_files import copy_example
from matplotlib import pyplot
from numpydoc.docscrape import NumpyDocString

import tevol

API_PAGE_PATH = Path(__file__).parents[2] / "docs/api.md"
EXAMPLE_FILES = (
    "sweep.toml",
    "sweep.zarr",
    "7rsa.pdb",
    "1ctf.pdb",
    "decoys",
    "structures",
    "corpus.zarr",
)
CREATING_CALL_BY_FILE = {"sweep.zarr": "tevol.run(", "corpus.zarr": "tevol.survey("}
# Only tevol's modules use these members of public classes. Every other member must be documented.
INTERNAL_MEMBERS = {
    "ContactData": {
        "known_composition",
        "alignment_loader",
        "prefix",
        "statistics",
        "structures",
        "origin",
        "alignments",
        "has_sequences",
        "tau",
    },
    "ContactPotential": {"format_files", "format_text", "terms"},
    "ContactRule": {"from_options", "from_description"},
    "Estimate": {"from_parameters"},
    "Potential": {"terms", "needs_frames", "class_schemes"},
    "SequenceBatch": {
        "groupings",
        "from_stream",
        "iter_subsample",
        "select_rows",
        "iter_slices",
        "count_pairs_by_group",
        "count_pairs",
    },
    "Spec": {"model_post_init"},
}
PROPERTY_TYPES = property | functools.cached_property


def iter_public_members(cls):
    """Yield the name and value of each public method and property that tevol defines for `cls`.

    Members inherited from a public base class are omitted, as they are documented there.
    """
    private_bases = [
        base
        for base in cls.__mro__[1:]
        if base.__name__ not in tevol.__all__ and base.__module__.startswith("tevol")
    ]
    internal_names = INTERNAL_MEMBERS.get(cls.__name__, ())
    for defining_class in [cls, *private_bases]:
        for name, member in vars(defining_class).items():
            if name.startswith("_") or name in internal_names:
                continue
            if inspect.isfunction(member) or isinstance(member, classmethod | PROPERTY_TYPES):
                yield name, getattr(cls, name)


def iter_public_objects():
    """Yield the dotted name and value of each public function, class, method and property."""
    for name in tevol.__all__:
        api_object = getattr(tevol, name)
        if inspect.ismodule(api_object):
            for member_name in api_object.__all__:
                yield f"{name}.{member_name}", getattr(api_object, member_name)
            continue
        yield name, api_object
        if inspect.isclass(api_object):
            for member_name, member in iter_public_members(api_object):
                yield f"{name}.{member_name}", member


PUBLIC_OBJECTS = dict(iter_public_objects())
DOCSTRINGS_WITH_EXAMPLES = {
    name: api_object.__doc__
    for name, api_object in ({"tevol": tevol} | PUBLIC_OBJECTS).items()
    if ">>>" in (api_object.__doc__ or "")
}


def get_documented_names(section):
    """Return the names in a numpydoc `section`. An entry may have several, as "atoms, cutoff"."""
    return [name.strip().lstrip("\\*") for entry in section for name in entry.name.split(",")]


def get_public_field_names(cls):
    """Return the field names of a dataclass or a named tuple, except the internal ones."""
    field_names = set(getattr(cls, "_fields", ()))
    if dataclasses.is_dataclass(cls):
        field_names |= {field.name for field in dataclasses.fields(cls)}
    return field_names - INTERNAL_MEMBERS.get(cls.__name__, set())


def iter_docstring_errors(api_object):
    """Yield a message for each defect in the docstring of `api_object`."""
    with warnings.catch_warnings(action="error"):  # numpydoc only warns of a misspelt section
        sections = NumpyDocString(inspect.cleandoc(api_object.__doc__ or ""))
    if not "".join(sections["Summary"]).endswith("."):
        yield "the docstring has no summary"
    is_class = inspect.isclass(api_object)
    if isinstance(api_object, PROPERTY_TYPES) or (is_class and issubclass(api_object, Exception)):
        return

    if is_class and not sections["Parameters"]:  # a result type, which users do not construct
        attribute_names = set(get_documented_names(sections["Attributes"]))
        field_names = get_public_field_names(api_object)
        defined_names = field_names | {*dir(api_object), *inspect.get_annotations(api_object)}
        mismatched_names = (field_names - attribute_names) | (attribute_names - defined_names)
        if mismatched_names:
            yield f"Attributes and the class differ: {mismatched_names}"
        elif not attribute_names:
            yield "the docstring has neither Parameters nor Attributes"
    else:
        parameter_names = get_documented_names(sections["Parameters"])
        expected = [name for name in inspect.signature(api_object).parameters if name != "self"]
        if parameter_names != expected:
            yield f"Parameters has {parameter_names}, and the signature has {expected}"
    for section_name in ("Parameters", "Attributes", "Returns", "Yields"):
        for entry in sections[section_name]:
            if not "".join(entry.desc).strip():
                yield f"{entry.name or entry.type} has no description"

    if not is_class:
        returns_value = inspect.signature(api_object).return_annotation not in (None, "None")
        has_returns_section = bool(sections["Returns"] or sections["Yields"])
        if returns_value and not has_returns_section:
            yield "the docstring has no Returns"
        if has_returns_section and not returns_value:
            yield "the docstring has Returns, but the function returns None"
    examples = doctest.DocTestParser().get_examples("\n".join(sections["Examples"]))
    if not examples:
        yield "the docstring has no Examples"
    if any(example.options.get(doctest.SKIP) for example in examples):
        yield "an example is skipped"


def run_doctest(name, docstring):
    """Run the examples in `docstring`, and return the failure report, or "" if they all pass."""
    namespace = {"tevol": tevol, "np": np, "xr": xr, "pd": pd, "__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(docstring, namespace, name, None, 0)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    messages = []
    doctest.DocTestRunner(verbose=False, optionflags=flags).run(test, out=messages.append)
    return "".join(messages)


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("example_cache")


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_matches_the_signature(name):
    assert list(iter_docstring_errors(PUBLIC_OBJECTS[name])) == []


@pytest.mark.parametrize("name", DOCSTRINGS_WITH_EXAMPLES)
def test_docstring_examples_pass(name, cache_directory, tmp_path, monkeypatch):
    docstring = DOCSTRINGS_WITH_EXAMPLES[name]
    code = "".join(example.source for example in doctest.DocTestParser().get_examples(docstring))
    for file_name in EXAMPLE_FILES:
        creating_call = CREATING_CALL_BY_FILE.get(file_name)
        is_created_by_example = creating_call is not None and creating_call in code
        if re.search(rf'"{re.escape(file_name)}[":/]', code) and not is_created_by_example:
            copy_example(file_name, cache_directory, tmp_path)
    monkeypatch.chdir(tmp_path)
    failure_report = run_doctest(name, docstring)
    pyplot.close("all")
    if failure_report:
        pytest.fail(failure_report, pytrace=False)


VALID_DOCSTRING = """Add two numbers.

Parameters
----------
a
    One.
b
    The other.

Returns
-------
int
    Their sum.

Examples
--------
>>> 1 + 1
2
"""


@pytest.mark.parametrize(
    ("valid_text", "invalid_text", "expected_error"),
    [
        ("Add two numbers.\n\n", "", "no summary"),
        ("b\n    The other.\n", "", "Parameters has ['a']"),
        ("\nb\n", "\nb, c\n", "Parameters has ['a', 'b', 'c']"),
        ("a\n    One.\nb\n", "b\n    One.\na\n", "Parameters has ['b', 'a']"),
        ("    The other.\n", "", "b has no description"),
        ("Returns\n-------\nint\n    Their sum.\n\n", "", "no Returns"),
        (">>> 1 + 1\n2", "Add them.", "no Examples"),
        ("1 + 1", "1 + 1  # doctest: +SKIP", "skipped"),
    ],
)
def test_docstring_checker_reports_an_invalid_function_docstring(
    valid_text, invalid_text, expected_error
):
    def add_numbers(a, *, b) -> int: ...

    add_numbers.__doc__ = VALID_DOCSTRING
    assert list(iter_docstring_errors(add_numbers)) == []
    add_numbers.__doc__ = VALID_DOCSTRING.replace(valid_text, invalid_text)
    [error] = iter_docstring_errors(add_numbers)
    assert expected_error in error


@pytest.mark.parametrize("create_class", [dataclasses.make_dataclass, collections.namedtuple])
@pytest.mark.parametrize(("attributes", "mismatched_name"), [("a", "b"), ("a, b, c", "c")])
def test_docstring_checker_reports_a_missing_or_extra_attribute(
    create_class, attributes, mismatched_name
):
    pair_class = create_class("Pair", ["a", "b"])
    pair_class.__doc__ = f"A pair.\n\nAttributes\n----------\n{attributes}\n    The values.\n\n"
    pair_class.__doc__ += VALID_DOCSTRING[VALID_DOCSTRING.index("Examples") :]
    expected = [f"Attributes and the class differ: {{'{mismatched_name}'}}"]
    assert list(iter_docstring_errors(pair_class)) == expected


def test_doctest_runner_reports_a_failing_example():
    assert not run_doctest("add", VALID_DOCSTRING)
    assert "Expected" in run_doctest("add", VALID_DOCSTRING.replace("1 + 1", "1 + 2"))


def test_api_page_lists_exactly_the_public_objects():
    text = API_PAGE_PATH.read_text(encoding="utf-8")
    rst_blocks = re.findall(r"```\{eval-rst\}(.*?)```", text, re.DOTALL)
    documented_names = re.findall(r"^   ([\w.]+)$", "".join(rst_blocks), re.MULTILINE)
    assert sorted(documented_names) == sorted(PUBLIC_OBJECTS)


def test_importing_tevol_imports_neither_numpy_nor_dask():
    code = "import sys, tevol; tevol.InputError; print({'numpy', 'dask'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
