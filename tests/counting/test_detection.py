"""Placing prototypes against a naive description length, and fitting the model of a figure."""

import numpy as np
import pytest

from dask_sbc.counting.detection import TemplateBank, place
from dask_sbc.counting.figures import BODY, MARGIN, FigureModel, Perspective, fit_perspective, single_figures
from dask_sbc.imaging.background import OFF, ON, UNSURE

SIZE = 60, 120
MEANS = np.full((2, BODY + 2 * MARGIN, 16), 0.01)
MEANS[0, MARGIN:-MARGIN, 4:12] = MEANS[1, MARGIN:-MARGIN, 5:11] = MEANS[1, 24:-MARGIN, 2:14] = 0.9
BANK = TemplateBank.of(FigureModel(SIZE, Perspective(14.0, 0.3), np.array([0.6, 0.4]), MEANS))


def drawn(figure):
    """Pixel by pixel, what one figure saves of foreground and of background. It is NaN outside its template."""
    foot, x, size, component = figure
    _, rows, columns, above = BANK.layout[size]
    planes = np.full((2, *SIZE), np.nan)
    for row, column in np.ndindex(rows, columns):
        y, across = foot - above + row, x - columns // 2 + column
        if 0 <= y < SIZE[0] and 0 <= across < SIZE[1]:
            at = BANK.starts[size, component] + row * columns + column
            planes[:, y, across] = BANK.on[at], BANK.off[at]
    return planes


def naive_saving(mask, figures):
    on, off = np.zeros((2, *SIZE))
    for theirs in map(drawn, figures):
        on, off = np.fmax(on, theirs[0]), np.fmin(off, theirs[1])
    pixels = np.select([mask >= ON, mask == OFF], [on, off]) * BANK.row_weights[:, None]
    return pixels.sum() - sum(BANK.costs[foot, size] + BANK.component_costs[k] for foot, _, size, k in figures)


def mask_of(figures):
    return (ON * np.any([drawn(figure)[0] > 250 for figure in figures], axis=0)).astype(np.uint8)


def usual(foot, x, component=0):
    return foot, x, BANK.usual_sizes[foot], component


@pytest.mark.parametrize("seed", range(6))
def test_each_figure_saves_what_the_naive_code_says_and_more_than_it_costs(seed):
    rng = np.random.default_rng(seed)
    truth = [usual(rng.integers(15, 66), rng.integers(120), rng.integers(2)) for _ in range(2 + 2 * seed)]
    mask = np.where(rng.random(SIZE) < 0.06, rng.choice([OFF, UNSURE, ON], SIZE), mask_of(truth)).astype(np.uint8)
    figures, gains = place(mask, BANK)
    whole = naive_saving(mask, figures)
    assert [whole - naive_saving(mask, np.delete(figures, n, 0)) for n in range(len(figures))] == gains.tolist()
    assert gains.min() > 0 and whole >= 0.9 * naive_saving(mask, truth)
    np.testing.assert_array_equal(place(mask, BANK)[0], figures)


def test_figures_that_touch_or_hide_each_other_are_told_apart():
    truth = [usual(40, 20), usual(40, 27), usual(36, 80), usual(50, 83, 1)]
    figures = sorted(place(mask_of(truth), BANK)[0].tolist(), key=lambda figure: figure[1])
    np.testing.assert_allclose(np.array(figures)[:, :2], np.array(truth)[:, :2], atol=2)


@pytest.mark.parametrize("level", [OFF, UNSURE])
def test_specks_and_shadows_hold_no_figure(level):
    specks = np.random.default_rng(0).random(SIZE) < 0.03
    assert not len(place(np.where(specks, ON, level).astype(np.uint8), BANK)[0])


def test_the_perspective_is_that_of_the_lone_figures_among_groups_and_fragments():
    rng = np.random.default_rng(0)
    foot, x = rng.uniform(50, 300, (2, 600))
    kind = rng.choice(3, 600, p=[0.4, 0.3, 0.3])
    height = (
        (10 + 0.2 * foot)
        * rng.normal(1, 0.04, 600)
        * np.choose(kind, [1, *rng.uniform([1, 0.3], [1.8, 0.8], (600, 2)).T])
    )
    area = height**2 * np.choose(kind, [0.22, rng.uniform(0.35, 0.9, 600), rng.uniform(0.3, 0.8, 600)])
    perspective, is_lone = fit_perspective(np.c_[foot, x, height, area])
    np.testing.assert_allclose(perspective.height(np.array([50, 300])), [20, 70], rtol=0.03)
    assert (is_lone == (kind == 0)).mean() > 0.97


def test_prototypes_of_pairs_and_fragments_are_not_single_figures():
    means = np.array([1, 1.1, 1.9, 0.4])[:, None, None] * MEANS[0] / 2
    assert single_figures(np.array([0.4, 0.3, 0.2, 0.1]), means).tolist() == [True, True, False, False]
