"""The description of a store that `dask-sbc info` prints."""

from collections import Counter

import numpy as np

from dask_sbc.store.corpus import CorpusManifest
from dask_sbc.store.counts import CountingModel, CountingModelManifest, CountsManifest
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import Manifest, read_one_of, version_of
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import FittedReference, ReferenceManifest
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.shapes import MasksManifest, MixtureSummary, ShapeModelManifest, shape_text

Facts = dict[str, object]
_SCHEMAS: list[type[Manifest]] = [CorpusManifest, ReferenceManifest, ResultsManifest, CountsManifest]
_SCHEMAS += [CountingModelManifest, MasksManifest, ShapeModelManifest]


def describe(location: str) -> Facts:
    """Describe a store of any kind, as labels and values."""
    folder = Folder.at(location)
    manifest = read_one_of(folder, _SCHEMAS, "is no store of dask_sbc")
    return {"kind": manifest.KIND, "format version": version_of(folder), **_facts(folder, manifest)}


def _facts(folder: Folder, manifest: Manifest) -> Facts:
    match manifest:
        case CorpusManifest():
            return {
                "items": len(manifest.volumes),
                "failed": len(manifest.failed),
                "frames": sum(volume.item.frames for volume in manifest.volumes.values()),
                "shorter side": f"at most {manifest.size} pixels",
            }
        case ReferenceManifest() if manifest.state:
            return _reference(FittedReference.read(folder))
        case ResultsManifest():
            return _results(manifest)
        case CountsManifest(areas=areas, counted=rows):
            return {
                "items": len(rows),
                "failed": len(manifest.failed),
                "frames": sum(row.item.frames for row in rows.values()),
                "tracks": sum(row.totals.visitors[0] for row in rows.values()),
                "zones": ", ".join(areas.zone_names) or "none",
                "lines": "; ".join(",".join(f"{value:g}" for value in line) for line in areas.lines) or "none",
            }
        case CountingModelManifest(size=(height, width)):
            top, bottom = manifest.perspective.height(np.array([0, height]))
            return {
                "frames": f"{width}x{height} pixels",
                "figures": f"{top:.0f} pixels tall at the top, {bottom:.0f} at the bottom",
                "prototypes": len(CountingModel.read(folder).figures.weights),
                "lone figures": manifest.lone,
            }
        case MasksManifest(collection=masks):
            if masks is None:
                return {"state": "unfinished; run the command again"}
            return {"masks": masks.count, "shape": shape_text(masks.shape), "failed": len(manifest.failed)}
        case ShapeModelManifest(fitted=MixtureSummary() as fit):
            return {
                "components": fit.components,
                "shape": shape_text(fit.shape),
                "masks": fit.masks or "unknown",
                "pixel weights": fit.options.pixel_weights,
                "iterations": f"{len(fit.history)}, {'converged' if fit.converged else 'not converged'}",
            }
        case ReferenceManifest() | ShapeModelManifest():
            return {"state": "unfinished; run the fit again"}
    raise NotImplementedError(f"no description of a {manifest.KIND} store")


def _settings(settings: Settings) -> Facts:
    rate = {"rate": f"{settings.fps:g} frames/s, {settings.step_frames} to a time step"} if settings.temporal else {}
    return {
        "material": "video" if settings.temporal else "images",
        "shorter side": f"{settings.side} pixels",
        **rate,
        "channels": ", ".join(settings.channels),
        "mirrored": "yes" if settings.mirror else "no",
        **({"turned": f"by up to {settings.turn} degrees"} if settings.turn else {}),
        **({"network": settings.network.name} if settings.network else {}),
        "ignore mask": "yes" if settings.ignore else "no",
        "block": "{} x {} x {} cells".format(*settings.block),
    }


def _reference(reference: FittedReference) -> Facts:
    _, contents, manifest = reference
    rate, threshold = reference.false_alarm_rate, reference.threshold()
    return {
        "state": manifest.state,
        "items": len(contents.items),
        "failed": len(manifest.failed),
        "frames": sum(item.frames for item in contents.items),
        **_settings(contents.settings),
        "cells": contents.cells if contents.is_whole else f"{contents.cells}, the part of the footage that adds most",
        "shards": len(contents.shards),
        **({"accepted": ", ".join(manifest.accepted_ids)} if manifest.accepted else {}),
        "held out": reference.calibration.amount(),
        "threshold": "none" if threshold is None else f"{threshold:.2f} bits, for a false-alarm rate of {rate:g}",
        **({"catches": catches[1]} if (catches := reference.catches()) else {}),
        **({"outliers": ", ".join(map(str, rare))} if (rare := reference.rare_moments()) else {}),
    }


def _results(manifest: ResultsManifest) -> Facts:
    used, totals = set(), Counter[str]()
    for one in manifest.scored.values():
        used.add((manifest.scorings[one.scoring].reference, one.state))
        totals.update(flagged=int(one.flagged), events=len(one.events or ()), frames=one.item.frames)
    against = sorted({f"{url} (state {state})" if url else "each item itself" for url, state in used})
    return {
        "items": len(manifest.scored),
        "failed": len(manifest.failed),
        **{name: totals[name] for name in ("flagged", "events", "frames")},
        "keeps": manifest.keep,
        "reference": ", ".join(against),
    }
