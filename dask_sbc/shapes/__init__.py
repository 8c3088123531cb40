"""The weighted Bernoulli mixture over binary masks, its use as a prior, and placing its prototypes on a mask."""
