"""Provide the example specs that `tevol example` prints."""

from importlib import resources

from tevol.errors import InputError, format_suggestion


def read_example_spec(name: str) -> str:
    """Return the TOML text of the example spec `name`."""
    files = resources.files(__name__).iterdir()
    files_by_name = {
        file.name.removesuffix(".toml"): file for file in files if file.name.endswith(".toml")
    }
    if name not in files_by_name:
        raise InputError(
            f"There is no example spec named {name!r}; the examples are "
            f"{', '.join(sorted(files_by_name))}." + format_suggestion(name, files_by_name)
        )
    return files_by_name[name].read_text(encoding="utf-8")
