import numpy as np
import pytest
from models import random_layers, save_dense
from properties import SPECS, region
from scipy import sparse
from scipy.optimize import linprog

from vere_spec import repair
from vere_spec.budget import Budget
from vere_spec.errors import InputError
from vere_spec.metrics.behaviour import Behaviour, Limits
from vere_spec.metrics.domain import Boxes
from vere_spec.metrics.reading import Reading
from vere_spec.network.model import Model
from vere_spec.repairer.goal import Goal, Target
from vere_spec.repairer.lp import LinearProgram
from vere_spec.repairer.minimal import Constraints, Infeasible, Unsolved, size, smallest_change
from vere_spec.repairer.task import Options, Task

NORMS = ["linf", "l1"]


def one_neuron(rows, need):
    rows = np.array(rows, float)
    return Constraints(rows[:, None], sparse.eye_array(len(rows), format="csr"), np.array(need, float))


def textbook_cost(rows, need, norm):
    """Every row at once, with one bound on each weight or one on all."""
    count = rows.shape[1]
    bounds = np.eye(count) if norm == "l1" else np.ones((count, 1))
    matrix = np.block([[-rows, 0 * rows @ bounds], [np.eye(count), -bounds], [-np.eye(count), -bounds]])
    goal = np.append(np.zeros(count), np.ones(bounds.shape[1]))
    return linprog(goal, matrix, np.append(-need, np.zeros(2 * count)), bounds=(None, None)).fun


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_lazy_rows_give_the_textbook_optimum_at_any_scale(norm, scale):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(600, 20))
    need = rows @ rng.normal(size=20) - rng.exponential(size=600)
    factors = 10 ** rng.uniform(-9, 9, 600)
    change = smallest_change(one_neuron(rows * factors[:, None], scale * need * factors), norm, Budget())[0] / scale
    assert size(change, norm) == pytest.approx(textbook_cost(rows, need, norm), rel=1e-7)
    assert (rows @ change >= need - 1e-9).all()


@pytest.mark.parametrize("norm", NORMS)
def test_a_tiny_need_is_met_beside_a_large_one(norm):
    change = smallest_change(one_neuron(np.eye(2), [1, 1e-13]), norm, Budget())[0]
    assert change[0] == pytest.approx(1)
    assert 1e-13 <= change[1] < 1e-7


def test_among_equal_optima_the_least_used_weights_move():
    constraints = one_neuron([[1, 0, 0], [0, 1, 1]], [1, 0.5])
    change = smallest_change(constraints, "linf", Budget(), usage=np.array([1.0, 5, 1]))
    assert change[0] == pytest.approx([1, 0, 0.5])


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("rows", [[[1, 1], [-1, -1]], [[1, 1], [0, 0]]])
def test_contradictions_are_infeasible(norm, rows):
    with pytest.raises(Infeasible):
        smallest_change(one_neuron(rows, [1, 1e-3]), norm, Budget())


def test_no_time_is_not_infeasible():
    with pytest.raises(Unsolved):
        smallest_change(one_neuron(np.eye(2), [1, 1]), "l1", Budget.of(0))


def task(folder, last=None, **options):
    """Output 0 must not be the highest in a small box."""
    rng = np.random.default_rng(3)
    layers = random_layers(rng, 2, 24, 3)
    layers[1][1][0] += 4
    network = Model.load(save_dense(folder / "m.onnx", layers, last=last)).network
    x = rng.uniform(-1, 1, (3000, 2))
    centre = x[np.abs(network(x)[:, 0] - network(x)[:, 1:].max(axis=1) - 1).argmin()]
    box = region(centre - 0.1, centre + 0.1, [[-1, 1, 0], [-1, 0, 1]], [0, 0])
    points = rng.uniform(box.lower, box.upper, (200, 2))
    target = Target(box, True, 0.01, points, points[:0], np.zeros((0, 2, 2)))
    behaviour = Behaviour(Boxes((box,), "the box"), Reading(("argmax",)), Limits(0, 0, np.inf, 100))
    return Task(network, Goal((target,)), behaviour, Options("lp", **options), 200, rng, Budget())


@pytest.mark.parametrize("norm", NORMS)
def test_the_method_reaches_the_margin_and_then_has_no_more_to_offer(tmp_path, norm):
    job = task(tmp_path, norm=norm)
    method, target = LinearProgram(job), job.goal.targets[0]
    network = method.propose(job.goal).network
    assert target.region.condition.margin(target.points, network(target.points)).min() == pytest.approx(0.01, abs=1e-5)
    assert np.array_equal(network.weighted(1).weight, job.network.weighted(1).weight)
    assert np.array_equal(network.weighted(3).bias, job.network.weighted(3).bias)
    assert any(method.propose(job.goal) is None for _ in range(5))


def test_the_method_keeps_to_the_agreement_floor(shared, tmp_path):
    folder = shared / "benchmarks/acasxu"
    files = folder / "onnx/ACASXU_run2a_2_1_batch_2000.onnx", folder / "vnnlib/prop_2.vnnlib"

    def agreement(floor):
        behaviour = {"domain": SPECS / "domain.vnnlib", "decision": "argmin", "min_agreement": floor}
        result = repair(*files, output=tmp_path / "out.onnx", method="lp", **behaviour)
        assert result.verdict == "holds"
        return result.drift.agreements[0].outside.percent

    assert agreement(0) < 97 < agreement(97)


@pytest.mark.parametrize(("options", "message"), [({"layer": 1}, "only the output layer"), ({"last": "Relu"}, "Relu")])
def test_the_method_refuses_what_is_no_linear_program(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        LinearProgram(task(tmp_path, **options))
