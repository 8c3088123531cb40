"""DINOv2's features by `transformers`: `run_transformers.py PICTURE.npy FEATURES.npy BLOCK...`."""

import sys

import numpy as np
import torch
from transformers import AutoModel

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])

if __name__ == "__main__":
    picture = (np.load(sys.argv[1]) / 255 - MEAN) / DEVIATION
    with torch.no_grad():
        pixels = torch.tensor(picture.transpose(2, 0, 1)[None], dtype=torch.float32)
        states = AutoModel.from_pretrained("facebook/dinov2-small")(pixels, output_hidden_states=True).hidden_states
    blocks = [torch.nn.functional.normalize(states[int(block)][0, 1:], dim=1) for block in sys.argv[3:]]
    np.save(sys.argv[2], torch.cat(blocks, dim=1).numpy())
