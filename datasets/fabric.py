"""39 crops of 512 x 256 with one defect each, from the AITEX fabric database (doi:10.2478/aut-2019-0035).

Layout: fabric/images/NAME.png and fabric/masks/NAME.png.

Protocol: `score --self`, each image alone. The figure is the mean of the images' pixel AUROC.
"""

from pathlib import Path

from datasets.inspection import Inspection, read_mask


def load(data: Path) -> Inspection:
    masks = {path.name: read_mask(path) for path in sorted((data / "fabric/masks").glob("*.png"))}
    return Inspection(None, data / "fabric/images", masks, data / "fabric/masks")
