"""A real RTSP server with a camera that feeds it, and a real MQTT broker, all on loopback."""

import os
import shutil
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import pytest

from tests.support.processes import free_port, listens, wait_until
from tests.support.receiver import SECRET

_MEDIAMTX = """
logLevel: error
rtspAddress: 127.0.0.1:{port}
rtspTransports: [tcp]
rtmp: no
hls: no
webrtc: no
srt: no
authInternalUsers:
- {{user: guard, pass: {secret}, permissions: [{{action: publish}}, {{action: read}}]}}
paths:
  all_others:
"""


@contextmanager
def _serving(name, port, file, configuration, *words):
    if (program := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")) is None:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"this test needs {name} on PATH")
    file.write_text(configuration)

    with subprocess.Popen([program, *words, file], cwd=file.parent) as server:
        try:
            wait_until(lambda: listens(port) or server.poll() is not None)
            assert server.poll() is None
            yield server
        finally:
            server.kill()


class Rtsp:
    """MediaMTX. It listens while it is `serving`."""

    def __init__(self, folder):
        self._folder, self.port = folder, free_port()
        self.address = f"rtsp://guard:{SECRET}@127.0.0.1:{self.port}/gate"

    def serving(self):
        configuration = _MEDIAMTX.format(port=self.port, secret=SECRET)
        return _serving("mediamtx", self.port, self._folder / "mediamtx.yml", configuration)

    @contextmanager
    def filming(self, frames, fps):
        """Send these frames in real time, with a key frame every second. Yields the time of each that is sent."""
        stop, sent = threading.Event(), []

        def film():
            with suppress(av.FFmpegError), av.open(self.address, "w", "rtsp", {"rtsp_transport": "tcp"}) as output:
                options = {"g": str(fps), "tune": "zerolatency", "crf": "18", "sc_threshold": "0", "threads": "1"}
                stream, began = output.add_stream("libx264", Fraction(fps), options), time.monotonic()
                for number, frame in enumerate(frames):
                    if stop.wait(began + number / fps - time.monotonic()):
                        break
                    if not number:
                        stream.codec_context.height, stream.codec_context.width = frame.shape[:2]
                    output.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
                    sent.append(time.time())

        (camera := threading.Thread(target=film)).start()
        try:
            wait_until(lambda: sent or not camera.is_alive())
            assert sent, "the camera failed"
            yield sent
        finally:
            stop.set()
            camera.join()


@contextmanager
def mqtt_broker(folder):
    """Mosquitto. Yields its port, and the texts that are published."""
    from paho.mqtt.client import CallbackAPIVersion, Client

    port, texts, subscribed = free_port(), [], threading.Event()
    configuration = f"listener {port} 127.0.0.1\nallow_anonymous true\nlog_type none\n"
    with _serving("mosquitto", port, folder / "mosquitto.conf", configuration, "-c"):
        listener = Client(CallbackAPIVersion.VERSION2)
        listener.on_message = lambda *arguments: texts.append(arguments[2].payload.decode())
        listener.on_subscribe = lambda *_: subscribed.set()
        listener.connect("127.0.0.1", port)
        listener.subscribe("#")
        listener.loop_start()
        try:
            assert subscribed.wait(30)
            yield port, texts
        finally:
            listener.disconnect()
            listener.loop_stop()
