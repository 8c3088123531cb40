"""Sets of good and defective parts.

- MVTec AD bottle and screw, scaled to 256 x 256. Bergmann, Fauser, Sattlegger and Steger, CVPR 2019; © MVTec,
  CC BY-NC-SA 4.0 (https://www.mvtec.com/company/research/datasets/mvtec-ad). In the copy that was measured, a model
  paired screw's masks with its images again.
- KolektorSDD, scaled to 200 wide. Tabernik, Šela, Skvarč and Skočaj; Kolektor Group
  (https://www.vicos.si/resources/kolektorsdd). The split is not the authors': 120 good images are the reference.
- Juice bottles of MVTec LOCO AD, scaled to 200 x 400, with a label, fill or colour that is wrong for the place.
  Bergmann, Batzner, Fauser, Sattlegger and Steger; © MVTec, CC BY-NC-SA 4.0. The reference is half of the training
  set, and the good test images are the authors' validation split.
- Sawn wood with knots and cracks, 256 x 256. A mirror's subset, probably of Kodytek, Bodzas and Bilik, 2021.
- Hazelnuts, by ADFI, AI Robotics Ltd., CC BY-NC-SA 4.0. No masks.
- Circuit boards of DeepPCB, by Tang et al. The masks are boxes.
- Solar cells of ELPV, by Buerhop-Lutz, Deitsch et al., CC BY-NC-SA 4.0. No masks.
- Cookies, from the samples of Amazon's Lookout for Vision.

Layout: PNG or JPEG files in SET/train/good and SET/test/KIND, and SET/ground_truth/KIND/*_mask.png.

Protocol: fit `train/good` and score `test`. The figures are the AUROC of `score` over images, and of
`irregularity`, enlarged bilinearly, over all pixels pooled.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

SETS = {"bottle": "mvtec/bottle", "screw": "mvtec/screw"} | {
    name: name for name in ("kolektor", "juice", "wood", "hazelnut", "pcb", "solar", "cookies")
}


class Inspection(NamedTuple):
    """The folder of good images if there is one, the folder to inspect, and the defects by item name and as files.

    In a set without masks, all of a defective picture is marked.
    """

    reference: Path | None
    queries: Path
    masks: dict[str, np.ndarray]
    mask_folder: Path | None


def read_mask(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        return np.asarray(image.convert("L")) > 127


def load(data: Path, name: str) -> Inspection:
    folder, masks = data / SETS[name], {}
    truth = folder / "ground_truth" if (folder / "ground_truth").exists() else None
    for path in sorted(folder.glob("test/*/*.*")):
        kind = path.parent.name
        marked = truth and kind != "good" and truth / kind / f"{path.stem}_mask.png"
        masks[f"{kind}/{path.name}"] = read_mask(marked) if marked else np.full(read_mask(path).shape, kind != "good")
    return Inspection(folder / "train/good", folder / "test", masks, truth)
