"""py-motmetrics on two MOTChallenge files: `run_motmetrics.py TRUTH FOUND OVERLAP`."""

import sys

import motmetrics


def main(truth: str, found: str, overlap: float) -> None:
    tables = (motmetrics.io.loadtxt(path, fmt="mot15-2D") for path in (truth, found))
    pairs = motmetrics.utils.compare_to_groundtruth(*tables, "iou", distth=1 - overlap)
    scores = motmetrics.metrics.create().compute(pairs, metrics=["mota", "idf1", "num_switches"]).iloc[0]
    print(f"MOTA {scores.mota:.3f}, IDF1 {scores.idf1:.3f}, {scores.num_switches:.0f} switches")


if __name__ == "__main__":
    main(*sys.argv[1:3], float(sys.argv[3]))
