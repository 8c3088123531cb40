"""The weighted Bernoulli mixture over binary masks, and its use as a prior on regions."""
