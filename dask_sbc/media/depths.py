"""Pictures whose header says that their samples are narrower than the 8 or 16 bits that hold them."""

import re
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags

from dask_sbc.media.stacks import description

_JPEG2000_SIZES, _JPEG2000_DEPTH_AT, _JPEG2000_HEADER_BYTES = b"\xff\x4f\xff\x51", 42, 2**16


class White(NamedTuple):
    """The value of white as the file has it, and as Pillow gives it: it widens some formats itself."""

    stored: int
    decoded: int

    def range_of(self, pixels: np.ndarray, given: tuple[float, float] | None) -> tuple[float, float] | None:
        """The values of black and white in decoded pixels. The user gives them as the file has them."""
        if given is not None:
            return given[0] * self.decoded / self.stored, given[1] * self.decoded / self.stored
        # Samples above white show that they were widened before they were stored.
        return (0, self.stored) if self.stored == self.decoded and pixels.max() <= self.stored else None


def stated_white(image: Any) -> White | None:
    """White in a picture of narrow samples, or None. Call it before the first page is loaded."""
    if image.format == "PPM" and image.mode in ("L", "I", "RGB") and image.tile[0].codec_name in ("ppm", "ppm_plain"):
        white = image.tile[0].args[-1]
        decoded = 65535 if white > 255 and (image.mode == "I" or image.tile[0].codec_name == "ppm") else 255
        return None if white == decoded else White(white, decoded)
    if image.format == "JPEG2000":
        image.fp.seek(0)
        _, found, sizes = image.fp.read(_JPEG2000_HEADER_BYTES).partition(_JPEG2000_SIZES)
        bits = (sizes[_JPEG2000_DEPTH_AT - len(found)] & 127) + 1 if found else 8
        held = 16 if image.mode == "I;16" else 8
        return None if bits == held else White(2**bits - 1, int((2**bits - 1) * 2.0 ** (held - bits)))
    if image.format != "TIFF" or image.tag_v2.get(ExifTags.Base.SampleFormat, (1,))[0] != 1:
        return None
    bits = image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))[0]
    significant = re.search(r'\bSignificantBits="(\d\d?)"', description(image))
    whites = {2**bits - 1, 2 ** int(significant[1]) - 1 if significant else 0}
    whites.update(np.ravel(image.tag_v2.get(ExifTags.Base.MaxSampleValue, 0)).tolist())
    # A MaxSampleValue that is no depth's white is only the brightest pixel.
    white = min(whites & {2**depth - 1 for depth in range(9, 16)}, default=None)
    is_inverted = image.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == 0
    return White(white, white) if white and 8 < bits <= 16 and not is_inverted else None
