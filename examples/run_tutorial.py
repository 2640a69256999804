"""Run the tutorial notebook in an empty temporary directory, with this Python interpreter.

Usage: python examples/run_tutorial.py [--save]

With --save, the new outputs are written back to the notebook.
"""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

TUTORIAL_PATH = Path(__file__).parents[1] / "docs/tutorial.ipynb"

# Jupyter starts the first `python` on PATH as the kernel.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
os.environ["TEVOL_PROGRESS"] = "off"  # keeps progress bars out of the saved outputs

notebook = nbformat.read(TUTORIAL_PATH, as_version=4)
with tempfile.TemporaryDirectory() as working_directory:
    resources = {"metadata": {"path": working_directory}}
    config = Config(KernelManager={"ip": "127.0.0.1"})
    NotebookClient(notebook, resources=resources, config=config, record_timing=False).execute()
    if not Path(working_directory, "error.pdf").exists():
        sys.exit("The tutorial did not write its figure, error.pdf.")
if "--save" in sys.argv:
    for output in (output for cell in notebook.cells for output in cell.get("outputs", [])):
        if "text" in output:
            # Remove each warning's source location and source line, which are machine-specific.
            output.text = re.sub(r"(?m)^\S+:\d+: (\w*Warning: .*\n)(  .*\n)?", r"\1", output.text)
    nbformat.write(notebook, TUTORIAL_PATH)
