"""The compiled alpha- and beta-CROWN: its bounds are those of torch, and hold in sampled runs."""

import numpy as np
import pytest
import torch
from batched_networks import BUILDERS, chain
from engines import batched_neurons, obligation, run_rounds
from models import Graph
from test_branching import absolute_sum, cube, exact_minimum, outcome
from test_operators import FORMS, examples
from test_patches import circuit_and_boxes

from vere_spec.bounds.batched import sparse_crown
from vere_spec.bounds.batched.alpha_beta import Duals, by_step, certify, joined
from vere_spec.bounds.batched.condense import condense
from vere_spec.bounds.batched.crown import Objective, crown, propagate
from vere_spec.bounds.batched.sparse_crown import Problems, SparseCrown, suits_sparse
from vere_spec.bounds.batched.threads import torch_threads
from vere_spec.bounds.batched.wiring import Wiring
from vere_spec.budget import Budget
from vere_spec.search.batched import sparse_rounds, splitting
from vere_spec.search.batched.domains import Domains
from vere_spec.search.batched.goal import Goal

ROWS = 41
OF_RELUS = ["affine", "relu", "many inputs", "final relu", "leaky", "convolution", "residual", "max pool"]


def unmetered(effort):
    pass


def random_problems(root, kernel, rng):
    """Domains around sampled points, with any duals. Also those points' values in every step."""
    x = root.centre[0] + root.radius[0] * torch.from_numpy(rng.uniform(-1, 1, (ROWS, root.lower.shape[-1])))
    circuit, values = root.circuit, root.circuit.values(x, root.circuit.last)
    inner = torch.cat([x[:, :0], *(values[circuit.steps[i].inputs[0]] for i in circuit.activations)], -1)
    inner = inner[:, kernel.unstable]
    lower, upper = (joined(root, end)[0][:, kernel.unstable] for end in (lambda p: p.lower, lambda p: p.upper))
    is_split, duals = torch.from_numpy(rng.random(inner.shape) < 0.3), torch.from_numpy(rng.normal(size=inner.shape))
    lower, upper = torch.where(is_split & (inner > 0), 0, lower), torch.where(is_split & (inner < 0), 0, upper)
    members = torch.from_numpy(rng.integers(circuit.steps[-1].size, size=(ROWS, 2)))
    problems = Problems(lower, upper, duals.float(), torch.arange(ROWS), members, torch.full((ROWS, 2), 0.5))
    return problems, inner, values[-1]


def in_torch(root, kernel, problems, found):
    def whole(base, part):
        return joined(root, base).repeat(ROWS, 1, 1).masked_scatter(kernel.unstable, part.double())

    lower = by_step(root, whole(lambda part: part.lower, problems.lower))
    upper = by_step(root, whole(lambda part: part.upper, problems.upper))
    weights = torch.zeros(ROWS, root.circuit.steps[-1].size).double()
    weights.scatter_add_(1, problems.members, found.weights.double())
    duals = Duals(whole(lambda part: 0 * part.slope, found.duals), weights[:, None])
    return certify(root.within({i: (lower[i], upper[i]) for i in lower}), Objective({}), duals).bound[:, 0]


def assert_as_in_torch(network):
    root, _, in_range = propagate(*circuit_and_boxes(network, [0.5]), crown)
    if not (in_range.all() and suits_sparse(root) and root.circuit.steps[-1].settles):
        return
    kernel = SparseCrown(root, Budget())
    problems, _, _ = random_problems(root, kernel, np.random.default_rng(0))
    found = kernel.optimise(problems, 3, unmetered)
    for each in (found, found._replace(duals=problems.duals)):
        bound = kernel.certify(problems, each, problems.domain, unmetered)
        np.testing.assert_allclose(bound, in_torch(root, kernel, problems, each), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", FORMS)
def test_each_operator_gets_the_bounds_of_torch(name):
    for (_, model), _ in zip(examples(name, 3), range(8 if "Conv" in name or "Pool" in name else 1), strict=False):
        assert_as_in_torch(model.network)


@pytest.mark.parametrize("name", OF_RELUS)
def test_each_network_gets_the_bounds_of_torch(name, tmp_path):
    assert_as_in_torch(BUILDERS[name](1).load(tmp_path).network)


def test_a_linear_bottleneck_is_not_multiplied_out(tmp_path):
    g = Graph([1, 300])
    g.dense(g("Relu", g.dense(g.dense("x", 300, 2), 2, 300)), 300, 1)
    network = g.load(tmp_path).network
    assert Wiring(propagate(*circuit_and_boxes(network, [1.0]), None).relaxed).matrix.nnz <= 5 * 300
    assert_as_in_torch(network)


def test_a_long_run_of_affine_steps(tmp_path):
    g = Graph([1, 2])
    total = term = g("Relu", g.dense("x", 2, 4))
    for _ in range(1100):
        total = g("Add", total, term)
    assert_as_in_torch(g.load(tmp_path).network)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shift", [1e49, -1e49])
def test_real_values_beyond_float32_are_searched_in_silence(shift, tmp_path):
    g = Graph([1, 2])
    hidden = g("Relu", "x")
    for _ in range(2):
        hidden = g("Relu", g("MatMul", hidden, [[1e25, -1e25], [-1e25, 1e25]]))
    model = g.load(tmp_path)
    band = cube(model, [[1, 0], [-1, 0]], [shift - 5e49, shift + 5e49])
    proof = batched_neurons(model.network, obligation(band, None, "real"))
    assert proof.status == ("proved" if shift > 0 else "undecided")


@pytest.mark.parametrize("name", OF_RELUS[1:])
def test_bounds_hold_at_sampled_points(name, tmp_path):
    root = propagate(*circuit_and_boxes(BUILDERS[name](2).load(tmp_path).network, [1.0]), crown).relaxed
    kernel, rng = SparseCrown(root, Budget()), np.random.default_rng(1)
    problems, inner, outputs = random_problems(root, kernel, rng)
    rows, constraints = problems.domain, outputs.gather(1, problems.members)
    first, found = (kernel.optimise(problems, steps, unmetered) for steps in (0, 20))
    bound = kernel.certify(problems, found, rows, unmetered)
    assert (bound <= (constraints * found.weights).sum(1)).all() and bound.mean() > first.bound.mean()
    np.testing.assert_allclose(bound, found.bound, atol=1e-3)
    assert ((problems.lower < 0) & (problems.upper > 0))[rows, found.choice][found.choice >= 0].all()

    target, sign = torch.from_numpy(rng.integers(inner.shape[1], size=ROWS)), 1.0 - 2 * (rows % 2)
    for count in (0, 2):
        aimed = problems._replace(members=problems.members[:, :count], weights=problems.weights[:, :count])
        aimed = aimed._replace(target=target, scale=sign)
        found = kernel.optimise(aimed, 10, unmetered)
        excess = (constraints[:, :count] * found.weights).sum(1) / found.scale.abs()
        for each in (found, found._replace(scale=-found.scale)):
            bound = kernel.certify(aimed, each, rows, unmetered)
            assert bound.isfinite().all() and (bound <= sign * inner[rows, target] + excess).all()
        assert (kernel.certify(aimed, found._replace(scale=0 * sign), rows, unmetered) == -torch.inf).all()
        assert (kernel.certify(aimed, found._replace(scale=sign * torch.nan), rows, unmetered) == -torch.inf).all()


def test_no_result_depends_on_the_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(sparse_crown, "THREAD_COST", 1)
    root = propagate(*circuit_and_boxes(BUILDERS["residual"](2).load(tmp_path).network, [1.0]), crown).relaxed
    kernel, results = SparseCrown(root, Budget()), []
    problems, _, _ = random_problems(root, kernel, np.random.default_rng(1))
    for threads in (1, 3):
        with torch_threads(threads):
            found = kernel.optimise(problems, 5, unmetered)
            results.append([*found, kernel.certify(problems, found, problems.domain, unmetered)])
    assert all(map(torch.equal, *results))


@pytest.fixture
def compiled_rounds(monkeypatch):
    """From the first round on, with every domain narrowed."""
    monkeypatch.setattr(splitting, "LARGE_CIRCUIT", 0)
    monkeypatch.setattr(sparse_rounds, "FAR", 0)


@pytest.mark.usefixtures("compiled_rounds")
@pytest.mark.parametrize("seed", range(5))
def test_the_verdict_flips_at_the_exact_minimum(seed, tmp_path):
    model, row = chain("Relu", inputs=30)(seed).load(tmp_path), np.array([1.0, -1, 0])
    lowest = exact_minimum(model.network, row)
    assert outcome(model, cube(model, [row], [2e-5 - lowest]), "real").status == "proved"
    assert outcome(model, cube(model, [row], [-2e-5 - lowest]), "real").status == "violated"
    assert outcome(model, cube(model, [row], [-2e-5 - lowest]), "real", confirm=False).status != "proved"


@pytest.mark.usefixtures("compiled_rounds")
@pytest.mark.parametrize(("shift", "status"), [(0.01, "proved"), (-0.01, "violated")])
def test_input_constraints_and_conjunctions(shift, status, tmp_path):
    model, (a, b) = absolute_sum(30, tmp_path), np.eye(2, 30)  # y = |a| + |b|
    half_space = cube(model, [[1]], [shift - 0.5], normals=[-a - b], limits=[-0.5])
    band = cube(model, [[1], [-1]], [shift - 1, 1])
    assert [outcome(model, bad).status for bad in (half_space, band)] == [status] * 2


@pytest.mark.usefixtures("compiled_rounds")
@pytest.mark.parametrize("leak", [0.0, 0.2])
@pytest.mark.parametrize("seed", range(3))
def test_narrowed_domains_cover_every_violation(seed, leak, tmp_path, monkeypatch):
    monkeypatch.setattr(splitting.NeuronSplitting, "_is_obstacle", lambda *_: False)
    g, hidden = Graph([1, 5], seed), "x"
    for width in (5, 12, 12, 12):
        hidden = g("LeakyRelu", g.dense(hidden, width, 12), alpha=leak)
    g.dense(hidden, 12, 1)
    model, x = g.load(tmp_path), np.random.default_rng(seed).uniform(-1.5, 1.5, (20_000, 5)).clip(-1, 1)
    y = model.network(x)[:, 0]
    task = obligation(cube(model, [[1]], [-np.quantile(y, 0.02)]))
    goal = Goal.of(model.network, task.region, task.settings, crown)
    root = propagate(goal.circuit, {0: goal.box}, crown).relaxed
    search = splitting.NeuronSplitting(goal, condense(root, goal.free, np.inf, unmetered), goal.clauses, task)
    run_rounds(search, 8)
    domains = Domains.joined(list(search._stack.drain(999)))
    values = root.circuit.values(torch.from_numpy(x), root.circuit.last)
    inner = torch.cat([values[root.circuit.steps[i].inputs[0]] for i in root.circuit.activations], -1)
    violating = inner[y < np.quantile(y, 0.02)]
    assert ((domains.lower <= violating) & (violating <= domains.upper)).all(-1).any(0).all()
    assert ((domains.lower > joined(root, lambda part: part.lower)) & (domains.lower != 0)).any()
