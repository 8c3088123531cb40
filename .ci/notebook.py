"""Runs the plain script in a real kernel, whose event loop is running, and checks how its results show."""

from pathlib import Path

from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

script = Path(__file__).with_name("plain_script.py").read_text()
shown = ["corpus", "reference", "results", "results['marked.png']"]
notebook = new_notebook(cells=[new_code_cell(code) for code in (script, *shown)])
NotebookClient(notebook, timeout=300).execute()

assert not notebook.cells[0].outputs, notebook.cells[0].outputs
for cell in notebook.cells[1:]:
    (output,) = cell.outputs
    assert "<table>" in output.data["text/html"], cell.source
assert "<img" in output.data["text/html"]
