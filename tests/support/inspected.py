"""Scored pictures and clips whose flaws are known, for the tests of `evaluate` and `export`."""

import numpy as np
from click.testing import CliRunner

import dask_sbc as sbc
from dask_sbc.cli.main import main
from tests.support import synthetic

FLAW = slice(8, 24), slice(40, 56)
INTRUSION = 40, 65


def run(*words):
    """The exit status, the output, and the warnings and errors."""
    outcome = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    lines = [line for line in outcome.stderr.splitlines() if line.startswith(("Warning:", "Error:", "Failed:"))]
    return outcome.exit_code, outcome.stdout, lines


def part(seed, flawed=False):
    rng = np.random.default_rng(seed)
    picture = synthetic.noisy(rng, synthetic.image(0), 2)
    if flawed:
        picture[FLAW] = rng.integers(0, 2, (16, 16, 3)) * 255
    return picture


def fit_parts(folder):
    return sbc.fit({str(seed): part(100 + seed) for seed in range(8)}, folder / "parts.zarr")


def fit_walkers(folder):
    return sbc.fit({str(seed): synthetic.walking(seed) for seed in range(3)}, folder / "walkers.zarr", source_fps=25)


def write_clips(folder):
    synthetic.write_video(folder / "calm.mp4", synthetic.walking(1), options={"crf": "8"})
    synthetic.write_video(folder / "gate/intruder.mp4", synthetic.walking(2, intruder=INTRUSION), options={"crf": "8"})
    return folder


def write_parts(folder, names, flawed=True):
    for seed, name in enumerate(names):
        synthetic.write_image(folder / f"{name}.png", part(seed, flawed))
    return folder
