"""Pickles that release 0.1 wrote look for the estimator in this module."""

from dask_sbc.flows.mixture.estimator import WeightedBernoulliMixture

__all__ = ["WeightedBernoulliMixture"]
