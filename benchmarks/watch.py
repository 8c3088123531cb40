"""`watch` on a real RTSP server: the time to a message, and an hour's memory and disk. It needs mediamtx on PATH."""

import time
from collections.abc import Iterator
from itertools import chain, cycle, islice
from pathlib import Path

import dask_sbc as sbc
from benchmarks import workloads
from benchmarks.learning import megabytes
from benchmarks.metering import SBC, service, usage_of
from datasets import scenes
from tests.support.processes import wait_until
from tests.support.receiver import Receiver
from tests.support.servers import Rtsp

FPS = 10  # of the street
_INCIDENTS = "van", "running", "bag", "lying"


def latency(data: Path, scratch: Path) -> Iterator[str]:
    """Each incident begins at another point of a segment."""
    street, server, delays = scenes.load(data)["street"], Rtsp(scratch), {}
    clips = {path.stem: path for path in street.queries}
    calm, reference = list(workloads.decoded(clips["untouched"])), sbc.fit(street.reference, scratch / "ref")
    for number, name in enumerate(_INCIDENTS):
        lead = (9 + 2 * number) * FPS
        incident = list(workloads.decoded(clips[name]))
        frames = chain(islice(cycle(calm + calm[::-1]), lead), cycle(incident + incident[::-1]))
        with server.serving(), Receiver() as receiver:
            words = "watch", server.address, "--reference", reference.url, "-o", scratch / name
            with service(
                [*SBC, *words, "--notify", f"json://127.0.0.1:{receiver.port}"], log := scratch / f"{name}.log"
            ):
                wait_until(lambda log=log: "watching" in log.read_text())
                with server.filming(frames, FPS) as sent:
                    wait_until(lambda sent=sent: receiver.taken or len(sent) > 60 * FPS)
            start = sent[lead + street.labels[clips[name].name].start_frame]
            delays[name] = (
                f"{time.time() - start:.0f} s" if receiver.taken and receiver.taken[0]["attachments"] else "missed"
            )
    yield "from its start to the message with its picture: " + ", ".join(map(" ".join, delays.items()))


def hour(data: Path, scratch: Path) -> Iterator[str]:
    street, server, size = scenes.load(data)["street"], Rtsp(scratch), {"width": 192, "height": 144}
    normal = (frame for path in street.reference for frame in workloads.decoded(path, **size))
    reference = sbc.fit(workloads.encoded(normal, scratch / "normal.mp4", FPS), scratch / "ref")
    frames = [
        frame
        for path in street.queries
        if path.stem in ("untouched", "van")
        for frame in workloads.decoded(path, **size)
    ]
    words = "watch", server.address, "--reference", reference.url, "-o", scratch / "out", "--max-size", "30MB"
    with server.serving(), server.filming(cycle(frames), FPS), service([*SBC, *words], scratch / "log") as watch:
        peaks, sizes = [], []
        for _ in range(12):
            time.sleep(300)
            peaks.append(usage_of(watch.pid).peak_bytes / 1e6)
            sizes.append(megabytes(scratch / "out"))
    yield f"peak memory {peaks[-1]:.0f} MB, {peaks[-1] / peaks[0]:.2f}x that of the first five minutes"
    yield f"at most {max(sizes):.1f} MB on disk under --max-size 30MB"


CASES = {"latency": latency, "hour": hour}
