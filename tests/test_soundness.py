"""A slice of the campaign, proof that it can fail, and hand-made cases in which only rounding breaks a property."""

from dataclasses import replace
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from campaign import milp
from campaign.builder import Graph
from campaign.cases import Tally, Trial
from campaign.formulas import Atom, Formula
from campaign.graphs import dense
from campaign.rules import RuleTrial
from engines import batched, boxes, compiled, margin_search, neurons, obligation
from hypothesis import given
from hypothesis import strategies as st
from properties import at_most

from vere_spec.bounds.batched.outputs import output_bounds
from vere_spec.bounds.compiled import chain, problem
from vere_spec.bounds.compiled.native import load_search
from vere_spec.bounds.compiled.pool import Pool
from vere_spec.budget import Budget
from vere_spec.network import rewrites
from vere_spec.network.rounding import Rounding
from vere_spec.operators import Relu
from vere_spec.search import pair_proofs
from vere_spec.search.batched.goal import Clauses
from vere_spec.search.compiled import CompiledNeuronSplitting
from vere_spec.search.crosscheck import Replay
from vere_spec.spec.typed import RoundedAtom
from vere_spec.spec.variables import Variables

folded = mock.patch.object(problem, "FOLD_PRICE", 0)(compiled)
ENGINES = {"compiled": compiled, "folded": folded, "neurons": neurons, "batched": batched, "boxes": boxes}


@pytest.fixture(autouse=True, scope="module")
def compiled_prover():
    load_search(Budget())


def test_a_slice_of_the_campaign_finds_no_fault(tmp_path):
    total = Tally()
    for number in range(16):
        total += Trial(1, number, tmp_path, patience=2).run()
    assert total.faults == []
    for engine in ("compiled", "neuron", "batched", "batched neurons", "boxes"):
        assert total.counts[f"verdict: {engine} engine, holds"] and total.counts[f"verdict: {engine} engine, violated"]
    assert total.counts["oracle: MILP"] and total.counts["oracle: both engines"]
    assert total.counts["setting: folds at every split"]


def drop_the_rounding_of_sums(patch):
    patch.setattr(Rounding, "relative", lambda self, roundings: self.own)


def drop_the_compiled_weight_error(patch):
    merge = chain._merge
    patch.setattr(chain, "_merge", lambda *run: replace(layer := merge(*run), weight_error=0 * layer.weight_error))


def flip_the_compiled_slope(patch):
    layers = chain._layers
    patch.setattr(chain, "_layers", lambda *network: [flipped(layer) for layer in layers(*network)])


def flipped(layer):
    return replace(layer, leak=-layer.leak) if layer.leak < 1 else layer


def flip_the_batched_slope(patch):
    patch.setattr(Relu, "as_computed", lambda relu, *errors: flipped(relu))


def skip_a_compiled_branch(patch):
    run = Pool.run
    patch.setattr(Pool, "run", lambda *call: {i: replace(r, returned=r.returned[:-1]) for i, r in run(*call).items()})


def overstate_the_lemmas(patch):
    start = CompiledNeuronSplitting._start

    def with_halved_bounds(search, clauses):
        search._bounds = search._bounds / 2
        start(search, clauses)

    patch.setattr(CompiledNeuronSplitting, "_start", with_halved_bounds)


def skip_a_batched_branch(patch):
    screened = Clauses.screened
    patch.setattr(Clauses, "screened", lambda *call: replace(left := screened(*call), open=left.open[:-1]))


PLANTED = [
    (drop_the_rounding_of_sums, "batched"),
    (drop_the_compiled_weight_error, "compiled"),
    (flip_the_compiled_slope, "compiled"),
    (flip_the_batched_slope, "batched"),
    (skip_a_compiled_branch, "compiled"),
    (skip_a_batched_branch, "batched"),
    (drop_the_compiled_weight_error, "neuron"),
    (flip_the_compiled_slope, "neuron"),
    (skip_a_compiled_branch, "neuron"),
    (overstate_the_lemmas, "neuron"),
]


@pytest.mark.parametrize(("plant", "engine"), PLANTED)
def test_the_campaign_catches_a_planted_bug(plant, engine, monkeypatch, tmp_path):
    plant(monkeypatch)
    assert any(engine in fault for number in range(100) for fault in Trial(1, number, tmp_path).run().faults)


def read_dropped_nodes_as_written(patch):
    patch.setattr(rewrites, "_is_nearly_identity", lambda call: False)


def read_computed_constants_as_written(patch):
    patch.setattr(rewrites, "_other_constants", lambda *model: [])


def read_typed_numbers_as_exact(patch):
    patch.setattr(Variables, "element_type", lambda *variable: "real")


def prove_typed_sums_as_exact(patch):
    patch.setattr(RoundedAtom, "error", lambda *atom: Fraction(0))


@pytest.mark.parametrize(
    "plant",
    [
        read_dropped_nodes_as_written,
        read_computed_constants_as_written,
        read_typed_numbers_as_exact,
        prove_typed_sums_as_exact,
    ],
)
def test_the_campaign_catches_a_misreading(plant, monkeypatch, tmp_path):
    plant(monkeypatch)
    monkeypatch.setattr(Replay, "refutes", lambda *call: False)
    trials = (Trial(1, number, tmp_path) for number in range(400))
    assert any("holds, but" in fault for trial in trials if trial.origin for fault in trial.run().faults)


def status(engine, model, region, arithmetic="float"):
    return ENGINES[engine](model.network, obligation(region, model, arithmetic)).status


@st.composite
def tiny_networks(draw):
    """A model, a box, and a row of coefficients on the outputs."""
    rng, inputs = np.random.default_rng(draw(st.integers(0, 2**32))), draw(st.integers(1, 3))
    g = Graph(rng, (1, inputs))
    x = g.input
    for width in draw(st.lists(st.integers(1, 6), max_size=3)):
        x = g.node(draw(st.sampled_from(["Relu", "LeakyRelu"])), dense(g, x, width))
    centre, radius = rng.uniform(-1, 1, inputs), draw(st.sampled_from([1e-3, 0.3, 1]))
    return g.model(dense(g, x, 2)), (centre - radius, centre + radius), rng.standard_normal(2)


@given(tiny_networks())
def test_bounds_contain_sampled_outputs(example):
    model, box, row = example
    y = model.runtime.replay(np.random.default_rng(0).uniform(*box, (100, len(box[0])))).astype(float)
    low, high = output_bounds(model.network, *box)
    assert np.isfinite([low, high]).all() and (low <= y).all() and (y <= high).all()
    assert len(margin_search(model.network, at_most(row, (y @ row).min(), *box), rounds=1000).failed)


@pytest.mark.parametrize("engine", ENGINES)
@given(tiny_networks())
def test_verdicts_agree_with_an_exact_milp(engine, example):
    model, box, row = example
    formula = Formula([box], [], [[Atom(row, np.zeros(len(box[0])), Fraction(0))]])
    least = milp.least_margin(model.network, formula)[0]
    gap = 2e-3 * max(1, abs(least))
    assert status(engine, model, at_most(row, least - gap, *box)) == "proved"
    assert status(engine, model, at_most(row, least + gap, *box)) == "violated"


def scale_moved_past_a_product(g):
    return g.node("MatMul", g.node("Mul", g.input, g.constant(1e-20)), g.constant([[1e25]]))


def product_before_its_alpha(g):
    return g.node("Gemm", g.input, g.constant([[1e25]]), alpha=1e-20)


def leak_that_underflows(g):
    return g.node("LeakyRelu", g.input, alpha=1e-3)


def cancellation(g):
    return g.node("Sub", g.node("Add", g.input, g.constant(1e9)), g.constant(1e9))


def cancellation_round_a_stable_neuron(g):
    return g.node("Relu", g.node("Sub", g.node("Relu", g.node("Add", g.input, g.constant(1e9))), g.constant(1e9)))


def cast_to_half(g):
    return g.node("Neg", g.node("Cast", g.node("Cast", g.input, to=10), to=1))


def clip_beyond_a_coarser_type(g):
    return g.node("Clip", g.node("Mul", cast_to_half(g), g.constant(1e6)), g.constant(-7e4))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("build", "dtype", "x", "sign", "limit"),
    [
        (scale_moved_past_a_product, np.float32, 1e20, -1, -1e30),
        (product_before_its_alpha, np.float32, 1e20, -1, -1e30),
        (leak_that_underflows, np.float16, -1e-5, -1, 0),
        (cancellation, np.float32, 3, 1, 1),
        (cancellation_round_a_stable_neuron, np.float32, 3, 1, 1),
    ],
)
def test_what_holds_only_over_the_reals_is_not_proved_in_floats(engine, build, dtype, x, sign, limit):
    g = Graph(None, (1, 1), dtype)
    model, region = g.model(build(g)), at_most([sign], limit, [x], [x])
    assert sign * float(model.runtime.replay(np.array([[x]]))[0, 0]) <= limit
    assert ENGINES[engine](model.network, obligation(region)).status != "proved"
    assert ENGINES[engine](model.network, obligation(region, arithmetic="real")).status == "proved"


def test_a_clip_is_kept_beyond_the_range_of_a_coarser_type():
    g = Graph(None, (1, 1))
    assert g.model(clip_beyond_a_coarser_type(g)).network(np.ones((1, 1))) == -7e4


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("factor", "reach"), [(np.inf, 1), (1e30, 1e20), (1, 1e60)])
@pytest.mark.filterwarnings("error")
def test_a_possible_overflow_is_never_proved(engine, factor, reach):
    g = Graph(None, (1, 1))
    model = g.model(g.node("Relu", g.node("Mul", g.input, g.constant(factor))))
    region = at_most([1], -1, [-reach], [reach])
    assert ENGINES[engine](model.network, obligation(region)).status == "overflow"


@pytest.mark.parametrize(("dtype", "x"), [(np.float16, 100), (np.float64, 800)])
def test_a_softplus_that_onnxruntime_lets_overflow_is_not_proved(dtype, x):
    g = Graph(None, (1, 1), dtype, opset=18)
    network = g.model(g.node("Softplus", g.input)).network
    wide, narrow = (at_most([-1], -2 * x, [0], [end]) for end in (x, 5))
    assert batched(network, obligation(wide)).status == "overflow"
    assert batched(network, obligation(wide, arithmetic="real")).status == "proved"
    assert batched(network, obligation(narrow)).status == "proved"


def test_a_slice_of_the_campaign_on_rules_finds_no_fault(tmp_path):
    total = Tally()
    for number in range(4):
        total += RuleTrial(0, number, tmp_path).run()
    assert total.faults == [] and total.counts["oracle: has a known violation"]
    assert all(total.counts[f"verdict: {kind}, holds"] for kind in ("one run", "rises or falls", "matches, within"))


def narrow_the_cone(patch):
    patch.setattr(Relu, "slope_range", lambda relu, lower, upper: (0 * lower, 0 * lower))


def take_close_models_for_alike(patch):
    patch.setattr(pair_proofs, "computes_alike", lambda *models: True)


@pytest.mark.parametrize("plant", [narrow_the_cone, take_close_models_for_alike])
def test_the_campaign_on_rules_catches_a_planted_bug(plant, monkeypatch, tmp_path):
    plant(monkeypatch)
    assert any(RuleTrial(0, number, tmp_path).run().faults for number in range(100))
