"""The weighted Bernoulli mixture as the paper writes it: products, loops, and nothing from the package."""

import numpy as np


def joint(masks, weights, means, pixel_weights):
    """The terms (n, K) of Eq. 3."""
    terms = np.empty((len(masks), len(weights)))
    for n, mask in enumerate(masks):
        for k, weight in enumerate(weights):
            terms[n, k] = weight
            for x, mean, v in zip(mask.ravel(), means[k].ravel(), pixel_weights.ravel(), strict=True):
                terms[n, k] *= mean ** (v * x) * (1 - mean) ** (v * (1 - x))
    return terms


def em_step(masks, weights, means, pixel_weights, smoothing):
    terms = joint(masks, weights, means, pixel_weights)
    shares = terms / terms.sum(axis=1, keepdims=True)
    members = shares.sum(axis=0)
    new_means = [
        (sum(share * mask for share, mask in zip(shares[:, k], masks, strict=True)) + smoothing)
        / (members[k] + 2 * smoothing)
        for k in range(len(weights))
    ]
    return (members + smoothing) / (len(masks) + smoothing * len(weights)), np.array(new_means)


def planted(count, shape=(12, 13), components=4, noise=0.1, seed=0):
    """Noisy copies of random prototypes, each copy's prototype, and the prototypes."""
    rng = np.random.default_rng(seed)
    prototypes = rng.random((components, *shape)) < 0.5
    labels = rng.integers(components, size=count)
    return prototypes[labels] ^ (rng.random((count, *shape)) < noise), labels, prototypes
