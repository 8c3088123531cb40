"""OpenCV's HOG people detector on one core: `run_hog.py VIDEO ENLARGEMENT` prints frame, x0, y0, x1, y1, weight."""

import sys

import cv2

_MARGINS = 0.2, 0.1  # of the detector's window, which leaves room around a person


def main(path: str, enlargement: float) -> None:
    cv2.setNumThreads(1)
    hog, video, number = cv2.HOGDescriptor(), cv2.VideoCapture(path), 0
    hog.setSVMDetector(cv2.HOGDescriptor_getDefaultPeopleDetector())
    while (frame := video.read()[1]) is not None:
        enlarged = cv2.resize(frame, None, fx=enlargement, fy=enlargement)
        for box, weight in zip(*hog.detectMultiScale(enlarged, winStride=(8, 8), scale=1.05), strict=True):
            x, y, width, height = box / enlargement
            across, down = _MARGINS[0] * width, _MARGINS[1] * height
            print(number, x + across, y + down, x + width - across, y + height - down, weight, sep=",")
        number += 1


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
