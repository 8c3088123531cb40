"""Other tools to measure against. Each has an environment of its own, so none is a dependency."""

import os
import subprocess
import sys
from pathlib import Path

REQUIREMENTS = {
    "farneback": ["opencv-python-headless"],
    "hog": ["opencv-python-headless<5"],
    "motmetrics": ["motmetrics", "numpy<2"],
    "patchcore": ["anomalib", "timm", "torch==2.14.1", "torchvision==0.29.1", "opencv-python-headless"],
    "pdq": ["pdqhash", "av", "numpy>=2"],
    "transformers": ["torch==2.13.0", "transformers"],
    "stepmix": ["stepmix"],
}


def python(peer: str) -> Path:
    """The interpreter of the peer's environment under $SBC_PEERS, which is made on first use."""
    folder = Path(os.environ.get("SBC_PEERS", "~/.cache/dask-sbc-peers")).expanduser() / peer
    interpreter = folder / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    installed, wanted = folder / "installed.txt", "\n".join(REQUIREMENTS[peer])
    if not installed.exists() or installed.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([interpreter, "-m", "pip", "install", "--quiet", *REQUIREMENTS[peer]], check=True)
        installed.write_text(wanted)
    return interpreter
