"""Growing regions, and refining them."""

import numpy as np
import pytest

from dask_sbc.composition import growth
from dask_sbc.composition.growth import UNASSIGNED, CellAssignments, grow_regions, match_context, nearby_shifts
from dask_sbc.composition.index import nothing_forbidden
from dask_sbc.composition.refine import RegionCosts, refine
from tests.support import naive, synthetic


class Scene:
    """Two references that are much alike, and a query of uneven likeness to both, so that shifts compete."""

    def __init__(self, depth, seed):
        rng, self.temporal = np.random.default_rng(seed), depth > 1
        base = synthetic.descriptors(rng, depth, 12, 13)
        references = [synthetic.noisy(rng, base, 6), synthetic.noisy(rng, base[:, 2:, 1:], 6)]
        query = synthetic.noisy(rng, base, rng.choice([3, 15, 60], (depth, 12, 13, 1)))
        index = synthetic.index(references, self.temporal)
        model, shards = index.model, [index.shard(0), index.shard(1)]
        self.oracle = naive.Evidence(query, references, model.null, model.match_bits)
        self.context = match_context(query, model.null.evaluate(query)[0], model.match_bits, shards)
        self.shifts = np.array([(1, 0, -2, -1), (0, 0, 0, 0), (0, 0, 1, 0), (1, 1, 5, -4)], np.int32)
        self.shape, self.rng = query.shape[:3], rng

    def evidence_of(self, owner):
        cells = np.ndindex(self.shape)
        held = [self.oracle.at(cell, self.shifts[owner[cell]]) if owner[cell] >= 0 else 0 for cell in cells]
        return np.array(held, np.float32).reshape(self.shape)

    def scattered_owners(self):
        owner = self.rng.integers(-1, 3, self.shape).astype(np.int32)
        owner[np.isinf(self.evidence_of(owner))] = UNASSIGNED
        return owner


@pytest.fixture(params=[(1, 0), (1, 1), (3, 2), (3, 3)], ids=str)
def scene(request):
    return Scene(*request.param)


def test_growth_equals_the_oracle(scene):
    assignments = CellAssignments.none(np.prod(scene.shape))
    owned = [naive.cells_of(scene.evidence_of(np.full(scene.shape, number)) > 10) for number in range(2)]
    seeds = np.array([max(owned[0]), min(owned[1]), (0, 5, 5), (0, 11, 0)], np.int32)
    grow_regions(scene.context, seeds, scene.shifts, 0, scene.oracle.shift_bits, assignments)
    owner, share, evidence, pes = naive.grow_regions(scene.oracle, seeds, scene.shifts, float(growth._TAKEOVER_MARGIN))
    assert (owner >= 0).any()
    np.testing.assert_array_equal(assignments.owner, owner.ravel())
    for found, true in (assignments.share, share), (assignments.evidence, evidence), (assignments.pes, pes):
        np.testing.assert_allclose(found, true.ravel(), atol=1e-3)


def test_nearby_shifts_offers_only_allowed_improvements(scene):
    owner, seeds = scene.scattered_owners(), np.argwhere(np.ones(scene.shape)).astype(np.int32, order="C")
    evidence, assignments = scene.evidence_of(owner), CellAssignments.none(owner.size)
    assignments.owner[:], assignments.evidence[:] = owner.ravel(), evidence.ravel()
    forbidden = nothing_forbidden(2)
    forbidden[1] = -99, 99
    better = nearby_shifts(scene.context, seeds, scene.shifts, forbidden, assignments)
    offered = better[:, 0] != UNASSIGNED
    assert set(better[offered, 0]) == {0}
    for seed, shift in zip(map(tuple, seeds[offered]), better[offered], strict=True):
        assert scene.oracle.at(seed, shift) > evidence[seed] - 1e-3


@pytest.mark.parametrize(("face", "region"), [(0.5, 0), (3, 0), (3, 20)])
def test_refinement_raises_its_objective_and_keeps_the_evidence_right(scene, face, region):
    owner = scene.scattered_owners()
    evidence = scene.evidence_of(owner)
    for least_gain in (1, -1e-2) if region == 0 else (1,):  # single cells move without regard to a region's price
        before = naive.tidiness(owner, evidence, face, region, scene.temporal)
        refine(scene.context, scene.shifts, owner, evidence, RegionCosts(face, region, scene.temporal))
        assert naive.tidiness(owner, evidence, face, region, scene.temporal) > before + least_gain
        np.testing.assert_allclose(evidence, scene.evidence_of(owner), atol=1e-3)
