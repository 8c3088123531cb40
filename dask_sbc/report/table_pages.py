"""What the pages beside the archive's tables share: their place, their removal, and their rows."""

import posixpath
from typing import TYPE_CHECKING

from dask_sbc.media.source import Location
from dask_sbc.report.site import Json, Site, remove_site
from dask_sbc.store.folder import Folder

if TYPE_CHECKING:
    import pandas as pd


def site_at(page: Location) -> Site:
    """The `Site` of a page such as ranks.html, with assets in ranks_files. Raises if another program wrote either."""
    return Site(Folder.at(page), _assets_of(page))


def remove_page(page: Location, with_assets: bool) -> None:
    """Remove what an earlier run wrote of such a page, and nothing else."""
    remove_site(Folder.at(page), _assets_of(page), with_assets)


def title_of(page: Location) -> str:
    return posixpath.splitext(posixpath.basename(Folder.at(page).url))[0]


def records(table: "pd.DataFrame") -> list[Json]:
    """The table's rows, with None for NaN, which JSON lacks."""
    return list(table.astype(object).where(table.notna(), None).to_dict("records"))


def failure_rows(table: "pd.DataFrame") -> list[Json]:
    """A row for each item that was not searched. These go first among the rows that `browseSearched` lists."""
    return [{"name": name, "failure": cause} for name, cause in sorted(table.attrs["failed"].items())]


def _assets_of(page: Location) -> Folder:
    return Folder(posixpath.splitext(Folder.at(page).url)[0] + "_files")
