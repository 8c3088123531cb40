"""What later releases must keep, and the direction of imports."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import click
import pytest

import dask_sbc as sbc
from dask_sbc.cli.main import main

LAYERS = ["cli", "report", "flows", "cluster", "engine", "store", "media"]
LAYERS += ["counting", "detection", "retrieval", "composition", "shapes", "imaging"]
PACKAGE = Path(sbc.__file__).parent
READING = "--root --frames --axes --value-range --source-fps"
CLUSTER = "--workers --scheduler"
FUNCTIONS = {
    "accept": "results events * reference undo",
    "compose": "query reference * mirror size fps reading",
    "count": "sources output * model zones lines reset again size view reading",
    "ingest": "sources output * size reading",
    "fit": "sources output * mirror size fps ignore features turn false_alarm_rate max_size "
    "name_time time_zone append overwrite per_folder reading",
    "score": "sources reference output * shape_prior false_alarm_rate threshold again mirror size fps ignore "
    "only_new learn name_time time_zone rules notify keep reset per_folder reading",
    "watch": "sources reference output * per_folder max_age max_size max_silence stop options",
    "send_test_message": "notify *",
    "forget": "results items * older_than by_recording missing dry_run",
    "rank": "sources reference * top shortlist mirror skip_self reading",
    "cluster_items": "sources * k mirror reading",
    "reuse": "sources reference * min_evidence mirror skip_self cache reading",
    "duplicates": "sources * return_pairs cache reading",
    "evaluate": "results * labels masks recall output",
    "export": "results output * margin",
    "open_results": "location *",
    "write_report": "results * top",
}
COMMANDS = {
    "demo": f"--output {CLUSTER}",
    "ingest": f"--output --size {READING} {CLUSTER}",
    "fit": "--max-size --name-time --time-zone --features --turn --per-folder "
    f"--output --mirror --size --fps --ignore --false-alarm-rate --append --overwrite {READING} {CLUSTER}",
    "score": "--rules --threshold --only-new --learn --name-time --time-zone --notify --keep --per-folder --reset "
    "--reference --self --output --shape-prior --false-alarm-rate --again --mirror --size --fps --ignore "
    f"{READING} {CLUSTER}",
    "rank": f"--reference --output --top --shortlist --skip-self --mirror --view {READING} {CLUSTER}",
    "cluster": f"--output -k --mirror --view {READING} {CLUSTER}",
    "reuse": f"--reference --output --min-evidence --skip-self --mirror --cache --view {READING} {CLUSTER}",
    "duplicates": f"--output --cache --view {READING} {CLUSTER}",
    "report": f"--top {CLUSTER}",
    "evaluate": f"--labels --masks --recall --output {CLUSTER}",
    "export": f"--output --margin {CLUSTER}",
    "watch": "--max-age --max-size --max-silence --threshold --learn --name-time --time-zone --notify --keep --rules "
    f"--per-folder --reset --reference --output --shape-prior --false-alarm-rate {CLUSTER} "
    + READING.replace("--frames ", ""),
    "test-message": "--notify",
    "forget": "--older-than --by-recording --missing --dry-run",
    "accept": f"--reference --undo {CLUSTER}",
    "count": f"--output --model --zone --line --size --view --reset --again {READING} {CLUSTER}",
    "info": "",
    "reclaim": "",
    "masks ingest": f"--output --shape --threshold --volumes --root --overwrite {CLUSTER}",
    "masks extract": f"--output --shape --size --threshold --min-area --every --overwrite {READING} {CLUSTER}",
    "shapes fit": f"--output -k --pixel-weights --n-init --max-iter --tol --seed --overwrite {CLUSTER}",
    "shapes score": f"--model --output {CLUSTER}",
}


def commands(group, prefix=""):
    for name, command in group.commands.items():
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")
        else:
            yield prefix + name, {option.opts[-1] for option in command.params if isinstance(option, click.Option)}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_the_public_names():
    assert sorted(sbc.__all__) == sorted([*FUNCTIONS, "Detector", "SbcError", "WeightedBernoulliMixture"])


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_functions_arguments(name):
    parameters = inspect.signature(getattr(sbc, name)).parameters.values()
    positional = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    assert " ".join([*positional, "*", *(p.name for p in parameters if p.name not in positional)]) == FUNCTIONS[name]


def test_the_commands_and_their_options():
    assert dict(commands(main)) == {name: set(options.split()) for name, options in COMMANDS.items()}


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_down(layer):
    above = LAYERS[: LAYERS.index(layer)]
    outside = {"dask", "distributed", "zarr", "fsspec", "av", "pathlib", "os"} if layer in LAYERS[-6:] else set()
    outside |= {"distributed"} if layer in LAYERS[LAYERS.index("engine") :] else set()
    paths = set((PACKAGE / layer).rglob("*.py"))
    assert paths
    for path in paths:
        for module in imports(path):
            assert module[0] not in outside, path
            assert not (module[0] == "dask_sbc" and set(module[1:2]) & set(above)), path


def test_help_imports_nothing_heavy():
    script = "import sys; import dask_sbc.cli.main; print(sorted({'numpy', 'dask', 'numba', 'av'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
