"""Binary masks with labels: MNIST (LeCun, Cortes, Burges) and the Caltech-101 silhouettes (Marlin, Swersky, Chen,
de Freitas, https://people.cs.umass.edu/~marlin/data.shtml).

Layout: masks/mnist_5k.npz with `masks` (5,000 digits thresholded at 127) and `labels`, and
masks/caltech101_silhouettes.npz with `train`, `test`, `train_labels` and `test_labels`. All masks are 28 x 28.

Protocol: K = 10 on MNIST and K = 20 on the silhouettes' training split, with three seeds. The figures are the NMI
of the training masks' components with their labels, and the mean code length of the held-out masks. MNIST has no
split, so every fifth digit is held out.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

SETS = ("mnist", "silhouettes")
SEEDS = (0, 1, 2)


class Shapes(NamedTuple):
    training: np.ndarray
    labels: np.ndarray
    held_out: np.ndarray
    components: int


def load(data: Path, name: str) -> Shapes:
    if name == "mnist":
        with np.load(data / "masks/mnist_5k.npz") as digits:
            held = np.arange(len(digits["labels"])) % 5 == 4
            return Shapes(digits["masks"][~held], digits["labels"][~held], digits["masks"][held], 10)
    with np.load(data / "masks/caltech101_silhouettes.npz") as silhouettes:
        return Shapes(silhouettes["train"], silhouettes["train_labels"], silhouettes["test"], 20)
