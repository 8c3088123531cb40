"""The mixture beside StepMix: quality, speed on one core, and growth with the number of masks."""

import subprocess
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr
from distributed import Client, LocalCluster, get_task_stream
from scipy.special import logsumexp
from sklearn.metrics import normalized_mutual_info_score

import dask_sbc as sbc
from benchmarks import peers
from dask_sbc.shapes.mixture import SMOOTHING
from datasets import shapes


def stepmix(scratch: Path, *arguments: int) -> dict[str, Any]:
    """Fit the masks in scratch/masks.npz."""
    script, files = Path(__file__).with_name("run_stepmix.py"), [scratch / "masks.npz", scratch / "peer.npz"]
    subprocess.run([peers.python("stepmix"), "-P", "-W", "ignore", script, *files, *map(str, arguments)], check=True)
    with np.load(files[1]) as found:
        return dict(found)


def mean_bits(masks: np.ndarray, weights: np.ndarray, means: np.ndarray) -> float:
    flat, means = masks.reshape(len(masks), -1), means.reshape(len(weights), -1)
    joint = flat @ np.log(means).T + ~flat @ np.log1p(-means).T + np.log(weights)
    return float(-logsumexp(joint, axis=1).mean() / np.log(2))


def quality(name: str, data: Path, scratch: Path) -> Iterator[str]:
    training, labels, held_out, k = shapes.load(data, name)
    np.savez(scratch / "masks.npz", training=training)
    fits: dict[str, list[tuple[np.ndarray, np.ndarray, np.ndarray]]] = {}
    for seed in shapes.SEEDS:
        for weighting in ("variance", "uniform"):
            model = sbc.WeightedBernoulliMixture(k, pixel_weights=weighting, random_state=seed).fit(training)
            fits.setdefault(weighting, []).append((model.predict(training), model.weights_, model.means_))
        peer = stepmix(scratch, k, seed)
        fits.setdefault("StepMix", []).append((peer["components"], peer["weights"], peer["means"]))
        # StepMix does not smooth, which costs it bits that say nothing of its clusters.
        members = len(training) * peer["weights"][:, None]
        smoothed = (peer["means"] * members + SMOOTHING) / (members + 2 * SMOOTHING)
        fits.setdefault("StepMix, smoothed", []).append((peer["components"], peer["weights"], smoothed))
    for method, runs in fits.items():
        nmi = [normalized_mutual_info_score(labels, components) for components, _, _ in runs]
        bits = [mean_bits(held_out, weights, means) for _, weights, means in runs]
        yield (
            f"{method:<18} NMI {np.mean(nmi):.3f} ± {np.std(nmi):.3f}, "
            f"held-out bits {np.mean(bits):.1f} ± {np.std(bits):.1f}"
        )


def ellipses(count: int, seed: int = 0) -> np.ndarray:
    """64 x 64 ellipses of any aspect and slant, with 3% of the pixels flipped so that few words are empty."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[-1:1:64j, -1:1:64j].astype(np.float32)
    masks = np.empty((count, 64, 64), np.bool_)
    for batch in np.array_split(masks, -(-count // 250)):
        wide, tall, slant = rng.uniform((1, 1, -1), (8, 8, 1), (len(batch), 3)).astype(np.float32).T[..., None, None]
        batch[:] = (wide * (x + slant * y) ** 2 + tall * y**2 < 1) ^ (rng.integers(0, 256, batch.shape, np.uint8) < 8)
    return masks


def _fit_seconds(masks: Any, iterations: int, **options: Any) -> float:
    began = time.process_time()
    sbc.WeightedBernoulliMixture(16, max_iter=iterations, tol=0, **options).fit(masks)
    return time.process_time() - began


def speed(_: Path, scratch: Path) -> Iterator[str]:
    """CPU time of an iteration, as the difference between a long and a short `fit`."""
    masks = ellipses(100_000)
    np.savez(scratch / "masks.npz", training=masks)
    short, long = stepmix(scratch, 16, 0, 1), stepmix(scratch, 16, 0, 5)
    peer = (long["seconds"] - short["seconds"]) / (long["iterations"] - short["iterations"])
    yield f"StepMix   {len(masks) / peer:>9,.0f} masks/s; a fit of 5 iterations takes {long['seconds']:.1f} s"
    with dask.config.set(scheduler="synchronous"):
        _fit_seconds(masks[:1000], 1)  # compiles
        for weighting in ("variance", "uniform"):
            first, five, many = (_fit_seconds(masks, count, pixel_weights=weighting) for count in (1, 5, 21))
            ours = (many - first) / 20
            yield (
                f"{weighting:<9} {len(masks) / ours:>9,.0f} masks/s, {peer / ours:.1f}x StepMix; "
                f"a fit of 5 iterations takes {five:.1f} s, {long['seconds'] / five:.1f}x"
            )


def _cluster_seconds(client: Client, masks: Any, iterations: int) -> float:
    """The CPU time of a fit in the workers, the scheduler and the client together."""
    before = sum(client.run(time.process_time).values())
    return _fit_seconds(masks, iterations) + sum(client.run(time.process_time).values()) - before


def growth(_: Path, scratch: Path) -> Iterator[str]:
    """Two workers of 1 GB each, where a million unpacked masks take 4.1 GB."""
    batch, seconds = ellipses(10_000), {}
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="1GB", **local) as cluster, Client(cluster) as c:
        for count in (100_000, 1_000_000):
            masks = zarr.create_array(scratch / str(count), shape=(count, 64, 64), chunks=(1000, 64, 64), dtype=bool)
            for number, start in enumerate(range(0, count, len(batch))):
                masks[start : start + len(batch)] = np.roll(batch, (number % 3, number % 5), (1, 2))
            with get_task_stream(c) as stream:
                _fit_seconds(masks, 1)  # so that both workers have loaded their kernels
            seconds[count] = (_cluster_seconds(c, masks, 13) - _cluster_seconds(c, masks, 1)) / 12
            workers = {task["worker"] for task in stream.data if str(task["key"]).startswith("sbc-em")}
            yield f"{count:>9,} masks: {seconds[count]:.2f} CPU s an iteration, on {len(workers)} workers"
    yield f"ten times the masks take {seconds[1_000_000] / seconds[100_000]:.1f}x the time"


CASES = {**{name: partial(quality, name) for name in shapes.SETS}, "em speed": speed, "em growth": growth}
