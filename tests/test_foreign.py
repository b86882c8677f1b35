"""Graphs beyond our operators: what happens without the lirpa extra, the search itself, and the real libraries."""

import logging
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from engines import obligation
from models import Graph
from properties import region, write_property

import vere_spec
from vere_spec.budget import Budget
from vere_spec.network.model import Model
from vere_spec.operators import Unsupported
from vere_spec.search import foreign
from vere_spec.search.decide import decide
from vere_spec.search.falsifier import RUNTIME_POINTS, Falsifier
from vere_spec.search.proof import Settings
from vere_spec.search.verification import BRIEF_SECONDS
from vere_spec.spec.vnnlib import read_property

extra = pytest.mark.skipif(not all(map(find_spec, foreign.INSTALL)), reason="needs the lirpa extra and auto_LiRPA")


def on_cube(folder, inputs, bad, lower=-1, upper=1):
    return read_property(write_property(folder / "bad.vnnlib", [lower] * inputs, [upper] * inputs, 1, bad))


def summed(folder, operator, shape=(1, 2)):
    g = Graph(shape)
    g("MatMul", g(operator, "x"), np.ones((shape[-1], 1)))
    return g.load(folder)


def verdict(model, prop, arithmetic="real", attack=True):
    return decide(model, prop, Settings(arithmetic, attack=attack), Budget.of(60, 1))


def test_without_the_extra_a_violation_is_found_and_the_rest_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr(foreign, "find_spec", lambda name: None)
    model = summed(tmp_path, "Atan")
    assert verdict(model, on_cube(tmp_path, 2, "(>= Y_0 1.57)")).verdict == "violated"
    found = verdict(model, on_cube(tmp_path, 2, "(>= Y_0 1.7)"))
    assert found.verdict == "unknown" and not found.timed_out
    assert all(part in found.reason for part in ("Atan", 'pip install ".[lirpa]"', f"--no-deps {foreign.LIRPA}"))
    assert foreign.LIRPA in (Path(__file__).parents[1] / "docs/other-operators.md").read_text()


def test_a_supported_graph_imports_nothing_of_the_extra(tmp_path):
    model, prop = summed(tmp_path, "Tanh"), on_cube(tmp_path, 2, "(>= Y_0 1.7)")
    script = (
        "import sys, vere_spec; print(vere_spec.verify(*sys.argv[1:]).verdict,"
        "{'onnx2torch', 'auto_LiRPA', 'vere_spec.search.conversion'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "-c", script, model.path, prop.path], capture_output=True, text=True)
    assert run.stdout == "holds set()\n", run.stderr


def test_the_falsifier_follows_a_gradient_that_it_is_given(tmp_path):
    model, bad = summed(tmp_path, "Atan", (1, 200)), region([-1.5] * 200, [3] * 200, [[-1]], [249])
    for gradient, found in ((None, False), (lambda x, at_end: at_end / (1 + x * x), True)):
        falsifier = Falsifier(model.function, bad, np.random.default_rng(0), Budget(), gradient=gradient)
        assert (falsifier.attack()[1].min() < 0) == found


class Square:
    """Bounds on y = x0^2 + x1^2, by tangents and chords."""

    size = 4

    def __call__(self, rows, lower, upper):
        level = np.where(rows.T > 0, (((lower + upper) / 2) ** 2).sum(1)[:, None], (lower * upper).sum(1)[:, None])
        return rows[None] * (lower + upper)[:, None], -rows.T * level

    def contradicted(self, *arguments):
        return False


def search(bound, *arguments, **options):
    return foreign.LirpaSplitting(bound, obligation(region([-1, -1], [1, 1], *arguments, **options))).run()


@pytest.mark.parametrize(("step", "status"), [(0.01, "proved"), (-0.01, "undecided")])
def test_the_search_is_right_on_both_sides_of_each_kind_of_condition(step, status):
    assert search(Square(), [[-1]], [2 + step]).status == status
    assert search(Square(), [[1], [-1]], [step, 3], clauses=[[1], [0]]).status == status
    assert search(Square(), [[1], [-1]], [-0.5, 0.5 + step]).status == status
    assert search(Square(), [[1]], [0.25 + step], on_inputs=[[1, 0]]).status == status
    assert search(Square(), [[1]], [step - 0.5], normals=[[-1, -1]], limits=[-1]).status == status


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bound_that_is_not_finite_proves_nothing(value):
    class Broken(Square):
        def __call__(self, *arguments):
            slopes, intercepts = super().__call__(*arguments)
            return slopes, intercepts + value

    assert search(Broken(), [[-1], [-1]], [3, 4]).status == "undecided"


def test_a_crash_a_contradicted_bound_or_a_spent_budget_proves_nothing():
    class Crashing(Square):
        def __call__(self, *arguments):
            raise Unsupported("crashed")

    class Wrong(Square):
        def contradicted(self, *arguments):
            return True

    for bound, message in ((Crashing(), "crashed"), (Wrong(), "contradicts")):
        with pytest.raises(Unsupported, match=message):
            search(bound, [[-1]], [3])
    late = obligation(region([0, 0], [1, 1], [[-1]], [3]), budget=Budget.of(0))
    assert foreign.LirpaSplitting(Square(), late).run().status == "timeout"


@extra
@pytest.mark.parametrize("shape", [(1, 2), (2,)])
def test_a_proof_is_labelled_real_valued_and_silent(shape, tmp_path, capfd):
    model, before = summed(tmp_path, "Atan", shape), (list(logging.root.handlers), sys.getrecursionlimit())
    safe = on_cube(tmp_path, 2, "(>= Y_0 1.58)")
    real, rounded = verdict(model, safe), verdict(model, safe, "float")
    assert real.verdict == "holds" and "auto_LiRPA" in real.reason
    assert rounded.verdict == "unknown" and "--arithmetic real" in rounded.reason
    assert verdict(model, on_cube(tmp_path, 2, "(>= Y_0 1.57)"), attack=False).verdict == "violated"
    assert capfd.readouterr() == ("", "") and before == (logging.root.handlers, sys.getrecursionlimit())


@extra
def test_gradients_find_what_sampling_misses_in_an_old_opset(tmp_path):
    proto = summed(tmp_path, "Atan", (1, 200)).stored.proto
    proto.opset_import[0].version = 8
    onnx.save(proto, tmp_path / "old.onnx")
    found = verdict(Model.load(tmp_path / "old.onnx"), on_cube(tmp_path, 200, "(>= Y_0 249)", lower=-1.5, upper=3))
    assert found.verdict == "violated" and not found.branches


@extra
def test_wide_layers_are_bounded_silently(tmp_path, capfd):
    g, rows, box = Graph((1, 2)), np.ones((1, 1)), np.array([[[-0.5, -0.5]], [[0.5, 0.5]]])
    g.dense(g("Relu", g.dense(g("Relu", g.dense(g("Sin", g.dense("x", 2, 8)), 8, 300)), 300, 20)), 20, 1)
    model = g.load(tmp_path)
    slopes, intercepts = bounder(model)(rows, *box)
    x = np.random.default_rng(0).uniform(-0.5, 0.5, (2000, 2))
    assert (x @ slopes[0].T + intercepts <= model(x)).all()
    assert capfd.readouterr() == ("", "")


@extra
def test_a_conversion_that_differs_is_refused(tmp_path, monkeypatch):
    from vere_spec.search import conversion

    other = summed(tmp_path, "Tanh").stored.proto
    monkeypatch.setattr(conversion, "_readable", lambda proto: other)
    found = verdict(summed(tmp_path, "Atan"), on_cube(tmp_path, 2, "(>= Y_0 1.7)"))
    assert found.verdict == "unknown" and "differs from onnxruntime" in found.reason


def image(g, h):
    return g("Reshape", h, [1, 1, 4, 4])


def grouped(g, h):
    h = g("Sin", g("Conv", image(g, h), g.random(2, 1, 3, 3), pads=[1, 1, 1, 1]))
    h = g("Relu", g("Conv", h, g.random(2, 1, 3, 3), group=2, strides=[2, 2], pads=[1, 1, 1, 1]))
    return g("Flatten", g("Conv", h, g.random(16, 2, 2, 2)))


BOUNDED = {name: lambda g, h, name=name: g(name, h) for name in ("Sin", "Cos", "Erf", "Softplus", "Atan", "Exp")}
BOUNDED |= {
    "Softmax": lambda g, h: g("Softmax", h),
    "LogSoftmax": lambda g, h: g("LogSoftmax", h),
    "product": lambda g, h: g("Mul", h, g("Sigmoid", h)),
    "Max": lambda g, h: g("Max", h, g.dense(h, 16, 16)),
    "Sqrt": lambda g, h: g("Sqrt", g("Add", g("Abs", h), 0.1)),
    "LayerNormalization": lambda g, h: g("LayerNormalization", h, g.random(16), g.random(16)),
    "Conv": lambda g, h: g("Flatten", g("Conv", g("Sin", image(g, h)), g.random(4, 1, 3, 3))),
    "grouped Conv": grouped,
}
REFUSED = {
    "Cast": lambda g, h: g("Cast", g("Cast", h, to=7), to=1),
    "Pad": lambda g, h: g("Pad", image(g, h), [0, 0, 1, 1, 0, 0, 1, 1], 1.5),
    "MaxPool": lambda g, h: g("MaxPool", image(g, h), kernel_shape=[3, 3], strides=[3, 3], pads=[1, 1, 1, 1]),
    "LeakyRelu": lambda g, h: g("LeakyRelu", h, alpha=2.0),
}


def bounder(model):
    prop = SimpleNamespace(regions=[region([-2, -2], [2, 2], [[1]], [0])])
    return foreign.bounder(foreign.convert(model, prop, 0, Budget(threads=1)), Budget(threads=1))


@extra
@pytest.mark.parametrize("name", BOUNDED)
def test_bounds_contain_samples(name, tmp_path):
    g, rng = Graph((1, 2), 1), np.random.default_rng(0)
    h = BOUNDED[name](g, g.dense("x", 2, 16))
    g("Concat", h, g("Relu", g.dense(g("Relu", h), 16, 4)), axis=1)
    model, rows = g.load(tmp_path), np.vstack([np.eye(20), -np.eye(20)])
    centre, radius = rng.uniform(-3, 3, (60, 1, 2)), 4 * rng.random((60, 1, 2)) ** 3
    bound = bounder(model)
    slopes, intercepts = bound(rows, (centre - radius)[:, 0], (centre + radius)[:, 0])
    x = centre + radius * rng.uniform(-1.1, 1.1, (60, 100, 2)).clip(-1, 1)
    y = model(x.reshape(-1, 2)).reshape(60, 100, 20) @ rows.T
    assert (np.einsum("bri,bpi->bpr", slopes, x) + intercepts[:, None] <= y + 1e-5 * (1 + np.abs(y))).all()
    assert not bound.contradicted(rows, slopes, intercepts, x[:, 0])
    assert bound.contradicted(rows, 0 * slopes, y[:, 0] + 1, x[:, 0])


@extra
@pytest.mark.parametrize("name", REFUSED)
def test_rules_that_are_wrong_are_not_used(name, tmp_path):
    g = Graph((1, 2))
    REFUSED[name](g, g.dense("x", 2, 16))
    with pytest.raises(Unsupported, match=f"not trusted for {name}"):
        bounder(g.load(tmp_path))


@extra
def test_a_logarithm_near_zero_is_not_clamped_into_a_proof(tmp_path):
    prop = on_cube(tmp_path, 1, "(<= Y_0 -50)", lower=1e-30)
    assert verdict(summed(tmp_path, "Log", (1, 1)), prop, attack=False).verdict != "holds"


@extra
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("dynamo", "approximate"), [(False, "none"), (True, "tanh")])
def test_torch_exports_are_proved(dynamo, approximate, tmp_path):
    import torch
    from torch import nn

    torch.manual_seed(0)
    layers = nn.Linear(2, 8), nn.GELU(approximate), nn.Unflatten(1, (2, 4)), nn.SiLU(), nn.Flatten(), nn.Linear(8, 1)
    torch.onnx.export(nn.Sequential(*layers).eval(), (torch.zeros(1, 2),), tmp_path / "m.onnx", dynamo=dynamo)
    model = Model.load(tmp_path / "m.onnx")
    highest = model(np.mgrid[-1:1:41j, -1:1:41j].reshape(2, -1).T).max()
    for step, expected in ((1e-3, "holds"), (-1e-3, "violated")):
        found = verdict(model, on_cube(tmp_path, 2, f"(>= Y_0 {highest + step})"), attack=False)
        assert found.verdict == expected, found.reason


def arctangent(folder):
    graph = Graph([1, 2])
    graph("Atan", "x")
    return graph.save(folder / "arctangent.onnx"), write_property(
        folder / "arctangent.vnnlib", [0, 0], [1, 1], 2, "(>= Y_0 2)"
    )


def test_an_attack_stops_between_parts_of_its_sample(tmp_path):
    model, prop = arctangent(tmp_path)
    falsifier = Falsifier(
        Model.load(model).runtime, read_property(prop).regions[0], np.random.default_rng(0), Budget(0)
    )
    assert np.isfinite(falsifier.margins(np.zeros((1000, 2)))).sum() == RUNTIME_POINTS


def test_a_graph_that_cannot_be_bounded_is_attacked_briefly(tmp_path, monkeypatch):
    seconds, attack = [], Falsifier.attack
    monkeypatch.setattr(foreign, "find_spec", lambda name: None)
    monkeypatch.setattr(
        Falsifier, "attack", lambda f, effort: seconds.append(f.budget.seconds_left) or attack(f, effort)
    )
    (found,) = vere_spec.verify(*arctangent(tmp_path)).properties
    assert found.verdict == "unknown" and "Atan" in found.reason and not found.timed_out
    assert max(seconds) <= BRIEF_SECONDS
