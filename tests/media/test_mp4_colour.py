"""The clips that reports and exports hold."""

import io

import av
import numpy as np
import pytest

from dask_sbc.media.drawing import clip_bytes

BT601, LIMITED = 6, 1


@pytest.mark.parametrize("size", [(48, 64), (720, 1280)])
def test_a_clip_states_the_colour_matrix_that_it_was_made_with(size):
    """Players take an untagged clip of 720 lines for BT.709, which would show this red some 20 levels off."""
    red, green, blue = colour = 200, 30, 60
    with av.open(io.BytesIO(clip_bytes([np.full((*size, 3), colour, np.uint8)] * 2, 25))) as container:
        frame = next(container.decode(video=0))
    assert (frame.colorspace, frame.color_range) == (BT601, LIMITED)
    luma = 16 + 219 / 255 * (0.299 * red + 0.587 * green + 0.114 * blue)
    assert frame.to_ndarray()[: size[0]].mean() == pytest.approx(luma, abs=1.5)
