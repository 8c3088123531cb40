"""The page of a folder that holds the results of several cameras: all their events, by time."""

import logging
import posixpath
from collections.abc import Callable, Sequence

from dask_sbc.cluster.connect import sharing_a_cluster
from dask_sbc.errors import SbcError, attempt
from dask_sbc.report.site import Json, Page, link_to
from dask_sbc.store.folder import Folder

logger = logging.getLogger(__name__)
_ABOUT_AN_ITEM = ("key", "note", "self", "accept", "pauses", "video")


def write_cameras_page(parent: Folder, cameras: Sequence[str], report: Callable[[Folder], Json]) -> str:
    """Call `report` on each camera's results, and write the page of all the events in the data that it returns."""
    page = Page(parent / "report.html")
    events: list[Json] = []
    failures: list[Json] = []
    with sharing_a_cluster():
        for camera in cameras:
            about = {"camera": camera, "folder": link_to(camera)}
            if isinstance(data := attempt(report, Folder(f"{parent.url}/{camera}")), SbcError):
                logger.error("%s", data)
                failures.append(about | {"name": camera, "failed": f"No report could be made. {data}"})
                continue
            for row in data["rows"]:
                item = about | {"name": f"{camera}/{row['name']}", "item": row["name"]}
                if cause := row.get("failed") or row.get("failure"):
                    failures.append(item | {"failed": cause})
                item |= {name: row[name] for name in _ABOUT_AN_ITEM if name in row}
                events += [item | {"id": f"{camera}/{one['id']}", "events": [one]} for one in row.get("events") or ()]
    # The sort is stable, so events without a clock time stay in the order of their names and seconds.
    events.sort(key=lambda row: (row["name"], row["events"][0]["start_seconds"]))
    events.sort(key=lambda row: row["events"][0]["start_time"], reverse=True)
    links = {camera: link_to(camera) for camera in cameras}
    return page.write("cameras.js", posixpath.basename(parent.url), {"rows": events + failures, "cameras": links})
