"""The description of a store that `dask-sbc info` prints."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from dask_sbc.store.corpus import CorpusManifest
from dask_sbc.store.counts import CountingModelManifest, CountsManifest, counting_model_facts, counts_facts
from dask_sbc.store.folder import Folder
from dask_sbc.store.manifest import kind_of, no_store, read_manifest, version_of
from dask_sbc.store.records import Settings
from dask_sbc.store.reference import FittedReference, ReferenceManifest
from dask_sbc.store.results_manifest import ResultsManifest
from dask_sbc.store.shapes import MasksManifest, ShapeModelManifest, masks_facts, model_facts

Facts = dict[str, object]


def describe(location: str) -> Facts:
    """Describe a store of any kind, as labels and values."""
    folder = Folder.at(location)
    kind = kind_of(folder)
    if kind not in _KINDS:
        raise no_store(folder, "is no store of dask_sbc")
    manifest_type, facts = _KINDS[kind]
    manifest = read_manifest(folder, manifest_type)
    return {"kind": kind, "format version": version_of(folder), **facts(folder, manifest)}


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


def _corpus(_: Folder, manifest: CorpusManifest) -> Facts:
    return {
        "items": len(manifest.volumes),
        "failed": len(manifest.failed),
        "frames": sum(volume.item.frames for volume in manifest.volumes.values()),
        "shorter side": f"at most {manifest.size} pixels",
    }


def _reference(folder: Folder, manifest: ReferenceManifest) -> Facts:
    if manifest.state is None:
        return {"state": "unfinished; run the fit again"}
    reference = FittedReference.read(folder)
    contents, rate, threshold = reference.contents, reference.false_alarm_rate, reference.threshold()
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


def _results(_: Folder, manifest: ResultsManifest) -> Facts:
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


_KINDS: dict[str | None, tuple[Any, Callable[[Folder, Any], Facts]]] = {
    "corpus": (CorpusManifest, _corpus),
    "reference": (ReferenceManifest, _reference),
    "results": (ResultsManifest, _results),
    "masks": (MasksManifest, masks_facts),
    "shape model": (ShapeModelManifest, model_facts),
    "counts": (CountsManifest, counts_facts),
    "counting model": (CountingModelManifest, counting_model_facts),
}
