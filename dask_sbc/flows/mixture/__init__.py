"""Fitting the mixture by distributed EM, and scoring masks with it."""
