"""Finding and decoding videos, images and arrays. Every reader gives (y, x, 3) RGB frames of uint8 or uint16."""
