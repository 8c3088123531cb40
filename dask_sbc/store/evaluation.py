"""The metrics that `evaluate` returns. The latest are kept in the results, for the report."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator

import msgspec

from dask_sbc.detection.accuracy import ConfusionTable, PixelMetrics, ThresholdMetrics
from dask_sbc.errors import SbcError, blaming, listed
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import key_of
from dask_sbc.store.results_manifest import ResultsManifest

EVALUATION = "evaluation.json"
GOOD = "good"
_NAMES_SHOWN = 10


class Evaluation(msgspec.Struct, frozen=True):
    """How results agree with labels. `print` gives a summary.

    Attributes
    ----------
    items, frames, pixels
        The metrics over whole items, over the frames of clips, and over the pixels of pictures. Each is None if its
        labels were not given, or are of one class.
    labels
        For each item that was evaluated, "good" or the kind of its anomaly.
    wanted_recall
        The recall that the `at_recall` tables were asked to reach.
    scores_key
        A hash of these items' scores, by which the report knows whether the metrics are still current.
    """

    items: ThresholdMetrics | None
    frames: ThresholdMetrics | None
    pixels: PixelMetrics | None
    labels: dict[str, str]
    wanted_recall: float | None
    scores_key: str

    def __repr__(self) -> str:
        levels = {"item": self.items, "frame": self.frames, "pixel": self.pixels}
        aurocs = [f"{name} AUROC {level.auroc:.3f}" for name, level in levels.items() if level]
        return f"<Evaluation: {', '.join(aurocs)}>"

    def __str__(self) -> str:
        kinds = Counter(self.labels.values()).most_common()
        lines = [f"Labels: {listed([f'{count} {kind}' for kind, count in kinds], _NAMES_SHOWN)}"]
        for name, level in {"Items": self.items, "Frames": self.frames, "Pixels": self.pixels}.items():
            if level is not None:
                areas = f"AUROC {level.auroc:.4f}, average precision {level.average_precision:.4f}"
                if isinstance(level, PixelMetrics) and level.aupro is not None:
                    areas += f", AUPRO {level.aupro:.4f}, best F1 {level.f1:.4f}"
                lines += ["", f"{name}: {areas} ({level.normal:,} normal, {level.anomalous:,} anomalous)"]
                lines += self._tables(level) if isinstance(level, ThresholdMetrics) else []
        # A name may hold line breaks or terminal escapes.
        return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)

    def _tables(self, metrics: ThresholdMetrics) -> Iterator[str]:
        named = {"current": metrics.current, "best F1": metrics.best_f1}
        named[f"recall {self.wanted_recall}"] = metrics.at_recall
        tables = {title: table for title, table in named.items() if table is not None}
        rows = [["", "threshold", "caught", "missed", "false alarms", "passed", "precision", "recall", "F1"]]
        rows += [[title, *_cells(table)] for title, table in tables.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        for title, *cells in rows:
            yield f"  {title:<{widths[0]}}" + "".join(map(str.rjust, cells, (width + 2 for width in widths[1:])))
        for title, table in tables.items():
            for what, names in ("Missed", table.misses), ("False alarms", table.false_alarms):
                if names:
                    yield f"  {what} ({title}): {listed(names, _NAMES_SHOWN)}"


def _cells(table: ConfusionTable) -> list[str]:
    counts = table.true_positives, table.false_negatives, table.false_positives, table.true_negatives
    rates = table.precision, table.recall, table.f1
    threshold = table.threshold or "several"
    if table.threshold and len(str(threshold)) > 12:  # a calibrated one; those that were chosen are printed exactly
        threshold = round(table.threshold, 2)
    return [str(threshold), *map(str, counts), *(f"{rate:.3f}" for rate in rates)]


def scores_key(manifest: ResultsManifest, names: Iterable[str]) -> str:
    """A hash that changes when one of these items is scored again or removed, but not with the threshold."""
    rows = (manifest.scored.get(name) for name in sorted(names))
    return key_of([row and (row.key, row.score) for row in rows])


def write_evaluation(file: Folder, evaluation: Evaluation) -> None:
    file.write("", json.dumps(msgspec.to_builtins(evaluation)).encode())  # msgspec refuses names that are not UTF-8


def read_evaluation(file: Folder) -> Evaluation:
    with blaming(file, "be read as metrics", ValueError, RecursionError):
        return msgspec.convert(json.loads(file.read("")), Evaluation)


def check_own_evaluation(file: Folder) -> None:
    """Raise if the file exists and is not an evaluation, so that it is not overwritten."""
    if file.exists() and file.read(""):
        try:
            read_evaluation(file)
        except SbcError:
            raise SbcError(f"{file}: exists and holds no metrics of `evaluate`; name another file") from None
