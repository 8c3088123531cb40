"""Print the figures: `python -m benchmarks DATA [NAME...]`. The modules in datasets/ give DATA's layout."""

import importlib
import logging
import tempfile
from pathlib import Path

import click

NAMES = (
    *("bounds", "detection", "alarms", "learning", "channels", "pictures", "archive", "copies"),
    *("speed", "arrays", "shapes", "counting", "scale", "operations", "cameras", "watch"),
)


@click.command()
@click.argument("data", type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(NAMES))
@click.option("--only", multiple=True, help="Run only the cases whose names contain this.")
def main(data: Path, names: tuple[str, ...], only: tuple[str, ...]) -> None:
    """Run the named benchmarks, or all of them, on the public sets in DATA."""
    logging.getLogger("dask_sbc").setLevel(logging.ERROR)  # most of these references are too small to vouch for a rate
    for name in names or NAMES:
        print(f"\n== {name}", flush=True)
        for case, measure in importlib.import_module(f"benchmarks.{name}").CASES.items():
            if not only or any(part in case for part in only):
                with tempfile.TemporaryDirectory() as scratch:
                    for line in measure(data, Path(scratch)):
                        print(f"{case:<24}{line}", flush=True)


if __name__ == "__main__":
    main()
