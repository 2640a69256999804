"""Record the spec and inputs of a sweep in its store, and compare them with another sweep's."""

import functools
import importlib.metadata
import json
import platform
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Self

from tevol.storage.schema import FORMAT_VERSION

_RECORDED_PACKAGES = ("tevol", "numpy", "xarray", "zarr", "dask", "distributed")


@functools.cache
def format_package_versions(*extra_packages: str) -> str:
    """Return the versions of Python, the core packages and `extra_packages` as a JSON object."""
    versions = {
        package_name: importlib.metadata.version(package_name)
        for package_name in (*_RECORDED_PACKAGES, *extra_packages)
    }
    return json.dumps(versions | {"python": platform.python_version()})


@dataclass(frozen=True)
class Provenance:
    """Provenance identifies a sweep by everything that determines its sequences."""

    spec: dict[str, Any]
    fingerprints: dict[str, str]  # a content digest for each matrix, composition, fold and so on
    sampler_version: int

    def to_attrs(self) -> dict[str, Any]:
        """Encode as dataset attributes, using only the strings and numbers that NetCDF allows."""
        return {
            "tevol_format_version": FORMAT_VERSION,
            "sampler_version": self.sampler_version,
            "spec": json.dumps(self.spec),
            "fingerprints": json.dumps(self.fingerprints),
            "versions": format_package_versions("numba", "aaindex"),
        }

    @classmethod
    def from_attrs(cls, attrs: dict[str, Any]) -> Self:
        """Decode the provenance from the dataset attributes `attrs`, the output of `to_attrs`."""
        spec = json.loads(attrs["spec"])
        fingerprints = json.loads(attrs["fingerprints"])
        return cls(spec, fingerprints, attrs["sampler_version"])

    def describe_difference(self, requested: Provenance) -> str | None:
        """Describe the first difference between this stored sweep and `requested`, if any.

        The sampler version is not compared.
        """
        stored_spec, requested_spec = self._flatten_spec(), requested._flatten_spec()
        for key in stored_spec | requested_spec:
            if stored_spec.get(key) != requested_spec.get(key):
                stored_text, requested_text = _format_differing_values(
                    stored_spec.get(key), requested_spec.get(key)
                )
                return f"{key} is {stored_text} in the store but {requested_text} in the spec"
        for input_name, fingerprint in self.fingerprints.items():
            if requested.fingerprints.get(input_name) != fingerprint:
                return f"the content of {input_name} has changed"
        return None

    def describe_sampler_mismatch(self, current_version: int) -> str | None:
        """Describe the mismatch, if the stored sampler version is not `current_version`."""
        if self.sampler_version == current_version:
            return None
        return (
            f"the store has sampler version {self.sampler_version} and the installed tevol has "
            f"{current_version}; sequences from different sampler versions cannot be mixed"
        )

    def iter_duplicate_warnings(self, pooled_dims: Collection[str] = ()) -> Iterator[str]:
        """Yield warnings about inputs with identical content, which give identical sequences.

        Inputs along `pooled_dims` are omitted, because pooling excludes their duplicates. There
        are at most 5 warnings, and each lists at most 3 duplicates.
        """
        names_by_fingerprint = defaultdict(list)
        for input_name, fingerprint in self.fingerprints.items():
            # An input along an axis is named "DIMENSION LABEL".
            if input_name.partition(" ")[0] not in pooled_dims:
                names_by_fingerprint[fingerprint].append(input_name)
        duplicate_groups = [
            input_names for input_names in names_by_fingerprint.values() if len(input_names) > 1
        ]
        for first_input_name, *duplicate_names in duplicate_groups[:5]:
            duplicates_text = ", ".join(duplicate_names[:3])
            if len(duplicate_names) > 3:
                duplicates_text += " and more"
            yield (
                f"{first_input_name} has the same content as {duplicates_text}: their cells are "
                "copies, not repeats."
            )

    def _flatten_spec(self) -> dict[str, Any]:
        """Return the spec as a flat dict, with each axis under the key "grid.AXIS"."""
        grid = {f"grid.{axis}": axis_labels for axis, axis_labels in self.spec["grid"].items()}
        settings = {key: value for key, value in self.spec.items() if key != "grid"}
        return settings | grid


def _format_differing_values(*setting_values: Any) -> list[str]:
    """Format the two unequal `setting_values` of one spec key as JSON.

    If both are lists and either has more than 8 items, show only 3 items of each, starting at their
    first difference.
    """
    if (
        not all(isinstance(value, list) for value in setting_values)
        or max(map(len, setting_values)) <= 8
    ):
        return [json.dumps(value, ensure_ascii=False) for value in setting_values]
    common_length = min(map(len, setting_values))
    start_index = next(
        (i for i in range(common_length) if setting_values[0][i] != setting_values[1][i]),
        common_length - 1,
    )
    return [
        f"[... {json.dumps(items[start_index : start_index + 3])[1:-1]} ...] ({len(items)} values)"
        for items in setting_values
    ]
