"""Points and properties: what counts as a witness, what a region contains, and sampling it."""

import numpy as np
import pytest
from properties import BAD, SQUARE

from vere_spec.spec.sampling import pull_inside, round_inside, sample, sample_regions
from vere_spec.spec.vnnlib import read_property

ONES = np.ones(2)


def cube(inputs, lower=-1, upper=1):
    return "".join(f"(assert (>= X_{i} {lower})) (assert (<= X_{i} {upper}))" for i in range(inputs))


@pytest.mark.parametrize(
    ("bounds", "dtype", "value", "expected"),
    [
        ("(= X_0 0.1)", np.float32, 0.1, True),
        ("(= X_0 0.1)", np.float64, 0.1, True),
        ("(= X_0 0.1)", np.float32, np.nextafter(np.float32(0.1), np.float32(0)), False),
        ("(< 0.1 X_0 0.1000000001)", np.float32, 0.1, True),
        ("(<= 0 X_0 0.1)", np.float32, 0.1, False),
        ("(<= 0 X_0 0.1)", np.float64, 0.1, False),
        ("(<= 0 X_0 0.5)", np.float32, 0.5, True),
        ("(< 0 X_0 0.5)", np.float32, 0.5, False),
        ("(<= 0 X_0 0.49999999999999999999)", np.float32, 0.5, False),
        # Just above the midpoint between 1 and the next float32, though its nearest float64 is the midpoint.
        ("(= X_0 1.0000000596046447753906250001)", np.float32, 1.0, False),
        ("(= X_0 1.0000000596046447753906250001)", np.float32, 1.0000001, True),
    ],
)
def test_witnesses_get_no_slack_but_for_intervals_without_a_number(read, bounds, dtype, value, expected):
    prop = read(f"(assert {bounds}){BAD}", inputs=1)
    assert prop.is_witness(np.array([value], dtype), ONES) == expected


def test_outputs_get_no_slack(read):
    prop = read(f"{SQUARE}(assert (> Y_0 1))")
    outputs = [1.0, np.nextafter(1.0, 2), np.inf, np.nan]
    assert [prop.is_witness(ONES, np.array([y, 0])) for y in outputs] == [False, True, False, False]


def test_an_equality_allows_only_what_rounding_explains(read):
    prop = read(f"{SQUARE}(assert (= (+ X_0 X_1) 0.9)){BAD}")
    x = np.array([0.3, 0.6], np.float32)
    assert prop.is_witness(x, ONES)
    assert not prop.is_witness(np.nextafter(x, np.float32(1)), ONES)
    assert not read(f"{SQUARE}(assert (<= (+ X_0 X_1) 0.9)){BAD}").is_witness(x, ONES)


SHAPES = {
    "box": "(<= X_0 0.30000001192092895) (< X_1 0.5) (= X_2 0.1)",
    "halfspace": "(< (+ X_0 X_1) 0.1)",
    "corner": "(>= (+ X_0 X_1 X_2) 2.9)",
    "slab": "(< 0.3 (+ X_0 (* 2 X_1)) 0.30001)",
    "plane": "(= (+ X_0 (* 0.3 X_1) X_2) 0.1)",
    "line": "(= X_0 (* 0.7 X_1)) (= X_2 (- 0.1 X_1))",
    "plane and halfspace": "(= X_0 (* 0.7 X_1)) (< (+ X_1 X_2) 0.1)",
    "tied to a pinned input": "(= X_0 0.1) (= X_1 X_0)",
    "wedge": "(<= (* 0.999 X_0) X_1 X_0)",
    "cycle": "(<= X_0 X_1 X_2 X_0)",
    "point": "(>= (+ X_0 X_1 X_2) 3)",
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sampled_and_pulled_points_become_witnesses(read, shape, dtype):
    prop = read(f"{cube(3)}(assert (and {SHAPES[shape]})){BAD}", inputs=3)
    [region] = prop.regions
    rng = np.random.default_rng(0)
    x = np.concatenate([sample(region, 100, rng, faces=True), pull_inside(region, rng.normal(0, 2, (100, 3)))])
    assert region.contains(x).all()
    rounded = round_inside(region, x, dtype)
    assert rounded.dtype == dtype and np.abs(rounded - x).max() < 1e-5 and region.contains(rounded).all()
    accepted = np.mean([prop.is_witness(point, ONES) for point in rounded])
    assert accepted >= 0.9


@pytest.mark.parametrize("width", ["0", "1e-9", "1e-5", "1e-2"])
def test_thin_slabs_are_sampled_evenly(read, width):
    [region] = read(f"{cube(3, 0, 1)}(assert (<= 1 (+ X_0 X_1 X_2) (+ 1 {width}))){BAD}", inputs=3).regions
    x = sample(region, 5000, np.random.default_rng(0))
    assert region.contains(x).all()
    # On a triangle, a uniform point's coordinate exceeds t with probability (1 - t)^2.
    for t in (0.1, 0.5, 0.8):
        assert np.abs((x > t).mean(axis=0) - (1 - t) ** 2).max() < 0.03


def test_a_plane_through_many_inputs_is_sampled_widely(read):
    total = " ".join(f"X_{i}" for i in range(300))
    [region] = read(f"{cube(300)}(assert (= (+ {total}) 10)){BAD}", inputs=300).regions
    x = sample(region, 200, np.random.default_rng(0))
    assert np.allclose(x.sum(axis=1), 10) and x.std(axis=0).min() > 0.35


def test_faces_corners_and_shares(read):
    prop = read(f"{cube(3)}(assert (or (<= X_0 -0.9) (>= X_0 0))){BAD}", inputs=3)
    rng = np.random.default_rng(0)
    assert (sample_regions(prop.regions, 1000, rng)[:, 0] < 0).sum() == 500
    region = prop.regions[0]
    x = sample(region, 2000, rng, faces=True)
    at_bounds = ((x == region.lower) | (x == region.upper)).sum(axis=1)
    assert np.bincount(at_bounds).min() > 100 and len(np.unique(x[at_bounds == 3], axis=0)) == 8


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_many_boxes_judge_points_as_each_alone_would(dtype, tmp_path):
    rng = np.random.default_rng(0)
    corners = rng.integers(0, 20, (60, 2)) / 10
    boxes = (
        f"(and (>= X_0 {a}) (<= X_0 {a + 0.25}) (>= X_1 {b}) (<= X_1 {b + 0.25}) (>= Y_0 {a}))" for a, b in corners
    )
    names = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0"))
    (path := tmp_path / "boxes.vnnlib").write_text(f"{names}(assert (or {' '.join(boxes)}))")
    prop, y = read_property(path), rng.uniform(0, 2, (620, 1))
    x = np.vstack([rng.uniform(-0.5, 2.5, (500, 2)), corners, corners + 0.25]).astype(dtype)
    alone = np.min([np.where(r.contains(x), r.condition.margin(x, y), np.inf) for r in prop.regions], axis=0)
    assert np.array_equal(prop.margin(x, y), alone) and np.array_equal(prop.contains(x), np.isfinite(alone))
    assert [prop.is_witness(x[i], y[i]) for i in range(500)] == (alone[:500] <= 0).tolist()
    assert 50 < (alone[:500] <= 0).sum() < np.isfinite(alone[:500]).sum()
