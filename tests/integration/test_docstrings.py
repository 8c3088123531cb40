"""The examples in docstrings run, and the public names are documented in full."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import dask_sbc as sbc

PACKAGE = Path(sbc.__file__).parent
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>>" in path.read_text()
]
EXAMPLES = [
    test for name in MODULES for test in doctest.DocTestFinder().find(importlib.import_module(name)) if test.examples
]


def section(name, title):
    found = re.search(rf"^{title}\n-+\n(.+?)(?=^\w+\n-+\n|\Z)", inspect.getdoc(getattr(sbc, name)), re.M | re.S)
    assert found, f"{name} has no {title}"
    return found[1]


@pytest.mark.parametrize("test", EXAMPLES, ids=lambda test: test.name)
def test_the_example_runs(test, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    report = []
    outcome = doctest.DocTestRunner(verbose=False, optionflags=doctest.NORMALIZE_WHITESPACE).run(
        test, out=report.append
    )
    assert not outcome.failed, "".join(report)


def test_no_example_is_missed():
    """Doctest passes over what it does not take for a function of the module, which a compiled kernel could be."""
    written = sum(len(re.findall(r"^ *>>> ", path.read_text(), re.M)) for path in PACKAGE.rglob("*.py"))
    assert sum(len(test.examples) for test in EXAMPLES) == written > 0


@pytest.mark.parametrize("name", sorted(set(sbc.__all__) - {"SbcError"}))
def test_a_public_name_documents_its_parameters_result_and_use(name):
    public = getattr(sbc, name)
    headings = re.findall(r"^\S[^:\n]*", section(name, "Parameters"), re.M)
    assert set(re.findall(r"\w+", " ".join(headings))) == set(inspect.signature(public).parameters)
    assert ">>>" in section(name, "Examples")
    assert (
        inspect.isclass(public)
        or inspect.signature(public).return_annotation is None
        or section(name, "Returns").strip()
    )
