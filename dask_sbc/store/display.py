"""HTML tables and pictures that show stores in notebooks. Every name and value is escaped."""

import base64
import html
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice

import numpy as np

from dask_sbc.media.charts import arranged, chart, grey_panel
from dask_sbc.media.encoding import picture_bytes
from dask_sbc.store.records import Item

_ROWS = 20


def table(title: str, columns: Sequence[str], rows: Iterable[Iterable[object]], count: int = 0) -> str:
    """An HTML table of the first rows. `count` is the number of all rows, for a note on how many are left out."""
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
    """An <img> of the irregularity map at the item's peak and, for a clip, a chart of the frames' scores."""
    top = max(float(peak_map.max()), threshold or 0, 1)
    panels = [grey_panel(f"Irregularity, 0 to {top:.0f} bits", peak_map, top)]
    if len(scores) > 1:
        starts = np.arange(0, len(scores), 1 + len(scores) // 500)
        points = list(zip(starts.tolist(), np.maximum.reduceat(scores, starts), strict=True))
        panels.append(chart(f"Frame scores; the map is of frame {frame}", "frame", points, level=threshold))
    data = base64.b64encode(picture_bytes(arranged([panels]), "PNG")).decode()
    return f'<img alt="irregularity at the peak" src="data:image/png;base64,{data}">'


def _text(value: object) -> str:
    text = "" if value is None else f"{value:,.2f}" if isinstance(value, float) else str(value)
    return html.escape(text.encode(errors="backslashreplace").decode())
