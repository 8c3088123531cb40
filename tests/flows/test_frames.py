"""Reading a stored item's frames again."""

import numpy as np

from dask_sbc.engine.sources import probe
from dask_sbc.flows.frames import FrameReader
from dask_sbc.flows.inputs import Reading, find_inputs
from dask_sbc.media import videos
from dask_sbc.store.folder import Folder
from tests.support import synthetic


def test_sparse_frames_are_read_by_seeking(tmp_path, monkeypatch):
    path = synthetic.write_video(tmp_path / "long.mp4", synthetic.clip(0, frames=300))
    footage = probe(find_inputs(path, Reading(), Folder.at(tmp_path)).sources[0])
    reader = FrameReader(footage.item(25), (32, 48), 25)
    everything, decoded, decode = np.stack(list(reader.frames(np.arange(300)))), [], videos._decode_from_time

    def counting(*arguments, **options):
        for frame in decode(*arguments, **options):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(videos, "_decode_from_time", counting)
    wanted = np.array([3, 4, 150, 299])
    np.testing.assert_array_equal(list(reader.frames(wanted)), everything[wanted])
    assert len(decoded) <= 24
