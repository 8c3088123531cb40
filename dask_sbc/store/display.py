"""Small tables and pictures, by which notebooks show stores. Every name and value is escaped."""

import base64
import html
import io
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from dask_sbc.store.records import Item

_ROWS = 20


def table(title: str, columns: Sequence[str], rows: Iterable[Iterable[object]], count: int = 0) -> str:
    """The first rows of `count`."""
    head = "".join(f"<th>{_text(column)}</th>" for column in columns)
    body = "".join(f"<tr>{''.join(f'<td>{_text(value)}</td>' for value in row)}</tr>" for row in islice(rows, _ROWS))
    rest = f"<p>and {count - _ROWS:,} more</p>" if count > _ROWS else ""
    # The classes keep MathJax from reading dollar signs in names.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p><b>{_text(title)}</b></p>'
        f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>{rest}</div>"
    )


def items_table(title: str, items: Sequence[Item], failed: Mapping[str, str]) -> str:
    rows = ([item.name, *item.size[::-1], item.frames] for item in items)
    failures = table("Failed", ["item", "message"], failed.items(), len(failed)) if failed else ""
    return table(title, ["item", "width", "height", "frames"], rows, len(items)) + failures


def peak_picture(peak_map: np.ndarray, frame: int, scores: np.ndarray, threshold: float | None) -> str:
    """The irregularity at the peak and, for a clip, the frames' scores."""
    from matplotlib.figure import Figure

    is_clip = len(scores) > 1
    figure = Figure((8 if is_clip else 4, 2.6), dpi=80, layout="constrained")
    axes = figure.subplots(1, 1 + is_clip, squeeze=False)[0]
    shown = axes[0].imshow(peak_map, cmap="inferno", vmin=0, vmax=max(peak_map.max(), threshold or 0, 1))
    axes[0].set(title=f"irregularity at frame {frame}" if is_clip else "irregularity", xticks=[], yticks=[])
    figure.colorbar(shown, label="bits")
    if is_clip:
        axes[1].plot(scores)
        axes[1].set(title="frame scores", xlabel="frame", ylim=(0, 1.1 * max(scores.max(), threshold or 0, 1)))
        if threshold is not None:
            axes[1].axhline(threshold, color="grey", linestyle="--")
    figure.savefig(file := io.BytesIO(), format="png")
    return (
        f'<img alt="irregularity at the peak" src="data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}">'
    )


def _text(value: object) -> str:
    text = "" if value is None else f"{value:,.2f}" if isinstance(value, float) else str(value)
    return html.escape(text.encode(errors="backslashreplace").decode())
