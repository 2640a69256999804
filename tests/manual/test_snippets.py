"""Run the code blocks of the README and the manual in order, each page in a separate directory.

- `<!-- needs: sweep.zarr 7rsa.pdb -->` names the example files that a page starts with.
- A block whose first line is a file name, as in `# sweep.toml` or `# mine.py`, is saved under it.
- Any other `sh` or `python` block is run, unless it follows `<!-- not run: the reason -->`.

The pages in tests/released/ are run too, since a program that follows them must keep working.
"""

import importlib
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from example_files import copy_example
from matplotlib import pyplot

REPOSITORY_ROOT = Path(__file__).parents[2]
PAGE_PATHS = [
    REPOSITORY_ROOT / "README.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
    *sorted(REPOSITORY_ROOT.glob("docs/*/*.md")),
]
CODE_BLOCK_PATTERN = re.compile(
    r"^(?P<skip_comment><!-- not run: [^\n]+ -->\n+)?"
    r"(?P<indent> *)```(?P<language>[^\n]*)\n(?P<code>.*?)^ *```$",
    re.MULTILINE | re.DOTALL,
)
FILE_NAME_PATTERN = re.compile(r"# ([\w-]+\.\w+)(;.*)?$", re.MULTILINE)
NON_EXECUTABLE_LANGUAGES = ("text", "toml", "yaml", "json", "{eval-rst}")

# Each import registers the example files of that module.
for module_path in Path(__file__).parent.glob("files_*.py"):
    importlib.import_module(module_path.stem)


@pytest.fixture(scope="session")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("example_cache")


def get_example_lines(text):
    """Return the set of lines in the code blocks of the Markdown `text`, except `text` blocks."""
    return {
        line
        for block in CODE_BLOCK_PATTERN.finditer(text)
        if block["language"] != "text"
        for line in block[0].splitlines()
    }


def read_pages():
    """Return the text of each page to run, by name.

    A released page is included only if it has example lines that the current page does not have.
    """
    page_texts = {
        path.relative_to(REPOSITORY_ROOT).as_posix(): path.read_text(encoding="utf-8")
        for path in PAGE_PATHS
    }
    for archive_path in sorted(REPOSITORY_ROOT.glob("tests/released/*.tar.xz")):
        with tarfile.open(archive_path) as archive:
            for member in archive:
                page_name = member.name.partition("manual/")[2]
                if not (member.isfile() and page_name):
                    continue
                released_text = archive.extractfile(member).read().decode()
                current_text = page_texts.get(page_name, "")
                if get_example_lines(released_text) - get_example_lines(current_text):
                    page_texts[f"{archive_path.name}/{page_name}"] = released_text
    return page_texts


PAGE_TEXTS = read_pages()


@pytest.mark.parametrize("page_name", PAGE_TEXTS)
def test_documentation_code_blocks_run_without_error(
    page_name, cache_directory, tmp_path, monkeypatch
):
    text = PAGE_TEXTS[page_name]
    namespace = {"__name__": "__main__"}
    for file_name in " ".join(re.findall(r"^<!-- needs: (.*) -->", text, re.MULTILINE)).split():
        copy_example(file_name, cache_directory, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for block in CODE_BLOCK_PATTERN.finditer(text):
        if block["skip_comment"]:
            continue
        code = block["code"]
        language = block["language"]
        line_number = text.count("\n", 0, block.start("code"))
        assert not block["indent"], f"line {line_number}: an indented block cannot be run"
        if file_name_match := FILE_NAME_PATTERN.match(code):
            Path(file_name_match[1]).write_text(code, encoding="utf-8")
        elif language == "python":
            # The padding makes the line numbers in a traceback those of the page.
            exec(compile("\n" * line_number + code, page_name, "exec"), namespace)
        elif language == "sh":
            process = subprocess.run(["bash", "-ec", code], capture_output=True, text=True)
            assert process.returncode == 0, (
                f"line {line_number}:\n{process.stdout[-1000:]}\n{process.stderr}"
            )
        else:
            assert language in NON_EXECUTABLE_LANGUAGES, (
                f"line {line_number}: the block has the unknown language {language!r}"
            )
        pyplot.close("all")
