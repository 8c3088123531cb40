"""`--per-folder`: one job for each first-level folder, all on one cluster."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from dask_sbc.cluster.connect import in_threads
from dask_sbc.errors import SbcError, blaming, counted
from dask_sbc.flows.inputs import flatten_sources
from dask_sbc.media.listing import MEDIA_SUFFIXES, FolderWalker
from dask_sbc.media.source import Location, filesystem
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Cameras(dict[str, T]):
    """The outcome for each camera that was done. `failed` gives the cause for each of the others."""

    def __init__(self) -> None:
        super().__init__()
        self.failed: dict[str, str] = {}


def find_cameras(sources: object, root: Location | None, *parents: Folder) -> dict[str, Folder]:
    """The subfolders of the one folder that `sources` names. Each of `parents` will hold a store for each camera."""
    given = [value for _, value in flatten_sources(sources)]
    if len(given) != 1 or not isinstance(given[0], str):
        raise SbcError("--per-folder needs one folder as its source, which holds a folder for each camera")
    if root is not None:
        raise SbcError("--per-folder names items by their path below the camera's folder, and takes no --root")
    top = Folder.at(given[0])
    for parent in parents:
        if parent == top:
            raise SbcError(f"{parent}: holds the cameras' sources; name another folder for their stores")
        if (kind := kind_of(parent)) is not None:
            raise SbcError(f"{parent}: is one {kind} store, and --per-folder needs a folder with one for each camera")
    fs, path = filesystem(top.url)
    with blaming(top, "be listed", OSError):
        if not fs.isdir(path):
            raise SbcError(f"{top}: is no folder, and --per-folder needs one")
        folders, files = FolderWalker(fs).first_level(path)
    names = [name for name in folders if not any(f"{p.url}/".startswith(f"{top.child(name)}/") for p in parents)]
    if not names:
        raise SbcError(f"{top}: holds no folders, and --per-folder needs one for each camera")
    if loose := [name for name in files if name.lower().endswith(tuple(MEDIA_SUFFIXES))]:
        logger.warning(
            "%s: passed over %s in no camera's folder, such as %s", top, counted(len(loose), "file"), loose[0]
        )
    return {name: top / name for name in names}


def camera_mask(camera: str, ignore: Location | None) -> Location | None:
    """A camera's ignore mask. `ignore` is one picture for all cameras, or a folder with CAMERA.png for some."""
    if ignore is None:
        return None
    masks = Folder.at(ignore)
    fs, path = filesystem(masks.url)
    if not fs.isdir(path):
        return ignore
    return masks.child(f"{camera}.png") if masks.exists(f"{camera}.png") else None


def for_each_camera(names: Iterable[str], job: Callable[[str], T]) -> Cameras[T]:
    """Run the cameras' jobs together. A failure is logged and the others go on. If all fail, the error is raised."""
    cameras, unlogged, done = Cameras[T](), list[str](), {}
    for name, future in in_threads(job, names := list(names)):
        try:
            done[name] = future.result()
        except Exception as error:
            is_expected = isinstance(error, SbcError)
            cameras.failed[name] = str(error) if is_expected else f"unexpected {type(error).__name__}: {error}"
            unlogged.append(name)
            last = error
        # A wrong option fails every camera alike, so errors are held back until one differs, and else raised once.
        while unlogged and (done or len(set(cameras.failed.values())) > 1):
            logger.error("camera %s: %s", unlogged[0], cameras.failed[unlogged.pop(0)])
    if cameras.failed and not done:
        raise last if unlogged else SbcError(f"none of the {len(cameras.failed)} cameras could be done")
    cameras.failed = dict(sorted(cameras.failed.items()))
    cameras.update((name, done[name]) for name in names if name in done)
    return cameras
