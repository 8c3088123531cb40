"""Run in OpenCV's environment: print the CPU seconds of Farnebäck flow for each frame in a .npy file."""

import sys
import time
from itertools import pairwise

import cv2
import numpy as np

cv2.setNumThreads(1)
frames = np.load(sys.argv[1])
began = time.process_time()
for before, after in pairwise(frames):
    cv2.calcOpticalFlowFarneback(
        before, after, None, 0.5, levels=3, winsize=15, iterations=3, poly_n=5, poly_sigma=1.2, flags=0
    )
print((time.process_time() - began) / (len(frames) - 1))
