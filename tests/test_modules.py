"""torch modules in and out. Repairs are judged in torch, on a fresh instance of the class."""

import copy
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from models import save_toy
from properties import write_property
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import vere_spec
from vere_spec.api.modules import exported
from vere_spec.files.arrays import Arrays
from vere_spec.files.columns import Columns
from vere_spec.files.data import read_data
from vere_spec.files.json_values import json_value
from vere_spec.network.model import Model
from vere_spec.testing import assert_holds

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def dense(first=None, middle=None):
    layers = first or nn.Linear(4, 8), middle or nn.Linear(8, 8), nn.Linear(8, 2)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


def normalised():
    hidden = nn.Linear(4, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.1), nn.Linear(12, 8, bias=False)
    return nn.Sequential(*hidden, nn.BatchNorm1d(8, affine=False), nn.ReLU(), nn.Linear(8, 2))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 3, 2, padding=1, bias=False), nn.BatchNorm2d(3), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3))
        self.head = nn.Linear(27, 2)

    def forward(self, image):
        x = self.stem(image)
        self.features = torch.relu(x + self.block(x))
        return self.head(self.features.view(x.size(0), -1))


class Buffered(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.full((4,), 0.2))
        self.register_buffer("axes", torch.randn(4, 4))
        self.mixing, self.layers = torch.randn(4, 4), dense()

    def forward(self, x, temperature=2.0):
        assert x.shape[1] == 4 and not x.isnan().any()
        temperature *= self.mean.max().item() * torch.ones(1).item()
        return self.layers((x @ self.axes - self.mean) @ self.mixing) / temperature


class Twin(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.head = nn.Linear(2, 4), nn.Linear(2, 4), nn.Linear(4, 2)
        self.right.weight = self.left.weight

    def forward(self, a, unused, b):
        hidden = self.left(a).relu() - self.right(b).relu()
        return {"scores": self.head(hidden), "label": hidden.argmax(1), "hidden": hidden}


class Embedded(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layers = nn.Embedding(3, 2), dense()

    def forward(self, category, x):
        return self.layers(torch.cat([self.table(category), x], 1))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 3, batch_first=True), nn.Linear(3, 2)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


def equal_values():
    module = dense(nn.Linear(4, 8))
    module.insert(2, copy.deepcopy(module[2]))
    for layer in module[::2]:
        nn.init.zeros_(getattr(layer, "bias", torch.zeros(1)))
    return module


def frozen():
    module = dense()
    module[0].requires_grad_(False), module[4].bias.requires_grad_(False)
    return module


def traced():
    return torch.jit.trace(normalised().eval(), torch.zeros(1, 4))


ROW, SEQUENCE, IMAGE = (torch.rand(3, *shape, generator=torch.Generator()) for shape in ((4,), (2, 2), (1, 2, 2)))
DENSE = "0.weight 0.bias 2.weight 2.bias 4.weight 4.bias"
NORMALISED = "0.weight 0.bias 4.weight 7.weight 7.bias"


def within(prefix, names):
    return " ".join(f"{prefix}.{name}" for name in names.split())


KINDS = {
    "batch norm": (normalised, ROW, NORMALISED),
    "residual": (Residual, IMAGE, "stem.0.weight block.0.weight block.0.bias head.weight head.bias"),
    "rows": (
        lambda: nn.Sequential(nn.Linear(2, 3, bias=False), nn.ReLU(), nn.Flatten(), nn.Linear(6, 2)),
        SEQUENCE,
        "0.weight 3.weight 3.bias",
    ),
    "buffers": (Buffered, ROW, within("layers", DENSE)),
    "twin": (Twin, (ROW[:, :2], ROW[:, 0], ROW[:, 2:]), "left.weight right.weight head.weight head.bias"),
    "embedding": (Embedded, (torch.tensor([2, 0, 1]), ROW[:, :2]), f"table.weight {within('layers', DENSE)}"),
    "recurrent": (Recurrent, SEQUENCE, "head.weight head.bias"),
    "equal values": (equal_values, ROW, "0.weight 0.bias 2.weight 2.bias 3.weight 3.bias 5.weight 5.bias"),
    "frozen": (frozen, ROW, "2.weight 2.bias 4.weight"),
    "all frozen": (lambda: dense().requires_grad_(False), ROW, DENSE),
    "float64": (lambda: dense().double(), ROW.double(), DENSE),
    "weight norm": (
        lambda: dense(parametrizations.weight_norm(nn.Linear(4, 8)), nn.utils.weight_norm(nn.Linear(8, 8), dim=None)),
        ROW,
        "0.parametrizations.weight.original0 0.parametrizations.weight.original1 0.bias 2.weight_g 2.weight_v 2.bias "
        "4.weight 4.bias",
    ),
    "constrained": (
        lambda: dense(
            parametrizations.spectral_norm(nn.Linear(4, 8)), prune.l1_unstructured(nn.Linear(8, 8), "weight", 0.5)
        ),
        ROW,
        "4.weight 4.bias",
    ),
    "scripted": (lambda: torch.jit.script(normalised()), ROW, NORMALISED),
    "traced": (traced, ROW, NORMALISED),
    "compiled": (lambda: torch.compile(dense(), backend="eager"), ROW, within("_orig_mod", DENSE)),
    "parallel": (lambda: nn.DataParallel(dense()), ROW, within("module", DENSE)),
}


def made(factory):
    torch.manual_seed(0)
    with warnings.catch_warnings(action="ignore"):
        return factory()


def box(inputs, bad="(>= Y_0 1000)", outputs=2):
    return write_property(Path("p.vnnlib"), [0] * inputs, [1] * inputs, outputs, bad)


def differing(module, state):
    assert list(module.state_dict()) == list(state)
    return {name for name, value in module.state_dict().items() if not torch.equal(value, state[name])}


def numbers(stored):
    """The graph without its nodes' names, which TorchScript counts up from one module to the next."""
    return list(stored.proto.graph.initializer), [(n.op_type, list(n.attribute)) for n in stored.proto.graph.node]


@pytest.mark.parametrize("kind", KINDS)
def test_changed_weights_come_back_as_the_module_whose_export_is_proved(kind, capfd, recwarn):
    factory, example, expected = KINDS[kind]
    module, rng = made(factory), np.random.default_rng(0)
    arguments = [x[:1] for x in (example if isinstance(example, tuple) else [example])]
    state, flat = copy.deepcopy(module.state_dict()), np.concatenate([x.ravel() for x in arguments])[None]
    given = [box(flat.size)], Arrays.of("example", example), None
    old = Model.of(exported(module, *given))
    moved = {i: tuple(p + rng.normal(0, 0.1, p.shape) for p in old.network.parameters(i)) for i in old.network.layers}
    wanted = old.network.with_parameters(moved)
    new = old.with_network(wanted)
    assert capfd.readouterr() == ("", "") and not recwarn

    fresh = made(factory).eval()
    fresh.load_state_dict(new.stored.export.module.state_dict())
    assert differing(fresh, state) == set(expected.split()) and not differing(module, state)
    assert numbers(exported(fresh, *given)) == numbers(new.stored)
    y = fresh(*arguments)
    y = torch.cat([y["scores"], y["hidden"]], 1) if kind == "twin" else y
    assert y.detach().numpy() == pytest.approx(wanted(flat), abs=1e-5)
    flags = [[p.requires_grad for p in each.parameters()] for each in (module, new.stored.export.module)]
    assert flags[0] == flags[1]


@pytest.fixture(scope="module")
def trained():
    """A classifier, left as its training loop ended, and rows. The rule is that class 1 wins in a corner."""
    module = made(normalised)
    x = torch.rand(3000, 4) * 4 - 3
    y = (x.sum(1) > -4).long()
    y[(x > 0).all(1) & (x[:, 0] > 0.6)] = 0
    x = torch.cat([x, torch.rand(30, 4) * 0.2 + 0.8])
    y, optimiser = torch.cat([y, torch.zeros(30).long()]), torch.optim.Adam(module.parameters(), 0.03)
    for _ in range(120):
        optimiser.zero_grad()
        functional.cross_entropy(module(x), y).backward()
        optimiser.step()
    return module, x, y


def judge(state, x, y):
    """The accuracy and the rule's least margin, in torch."""
    module = normalised().eval()
    module.load_state_dict(state)
    inside = module((torch.rand(20_000, 4) * 1.4 - 0.2).clip(0, 1)).detach()
    return (module(x).argmax(1) == y).float().mean().item(), (inside[:, 1] - inside[:, 0]).min().item()


def test_a_repair_gives_a_copy_and_leaves_all_else_alone(trained, capfd):
    module, x, y = trained
    state, gradients = copy.deepcopy(module.state_dict()), [p.grad.clone() for p in module.parameters()]
    rule, rows, random = box(4, "(>= Y_0 Y_1)"), x.clone(), torch.get_rng_state()
    with torch.inference_mode():
        result = vere_spec.repair(module, rule, data=(x, y))
    assert (result.status, result.verdict, result.output) == ("repaired", "holds", None)
    assert [path.name for path in Path().iterdir()] == [rule.name] and capfd.readouterr() == ("", "")
    assert not differing(module, state) and all(part.training for part in module.modules())
    assert all(map(torch.equal, [*gradients, rows], [*(p.grad for p in module.parameters()), x]))
    assert torch.equal(random, torch.get_rng_state()) and "module" not in json_value(result)

    before, after = judge(state, x, y), judge(result.module.state_dict(), x, y)
    assert before[1] < 0 < after[1] and after[0] > before[0] - 0.03 and not result.module.training
    result.module(x).sum().backward()
    assert_holds(result.module, rule)
    assert vere_spec.check(module, result.module, rule, data=(x, y)).status == "passed"
    assert vere_spec.falsify(module, rule, "bad.npz", count=5).found == 5


def test_the_output_is_the_proved_graph_or_its_state_dict(trained):
    module, x, _ = trained
    rule = box(4, "(>= Y_0 Y_1)")
    result = vere_spec.repair(module, rule, data=x.numpy(), output="fixed.pt", report="report.html")
    assert not differing(result.module, torch.load("fixed.pt"))
    page = Path("report.html").read_text()
    assert page.count("<img") >= 3 and "could not be drawn" not in page and "&lt;Sequential&gt;" in page
    again = vere_spec.repair(result.module, rule, output="fixed.onnx")
    assert again.status == "unchanged" and again.module is not result.module
    assert onnx.load("fixed.onnx") == exported(result.module, [rule], None, None).proto


@pytest.mark.parametrize(
    ("factory", "options"),
    [
        (dense, {}),
        (dense, {"example": ROW[0]}),
        (dense, {"data": ROW.long()}),
        (dense, {"data": ROW.tolist()}),
        (Residual, {"example": IMAGE[0]}),
        (Residual, {"data": torch.utils.data.TensorDataset(IMAGE, ROW[:, 0])}),
        (Residual, {"data": [IMAGE.double(), ROW[:, 0]]}),
        (Residual, {"data": "images.npz"}),
        (lambda: nn.Sequential(nn.Flatten(0), dense()), {"example": SEQUENCE[0]}),
        (lambda: nn.Sequential(nn.Embedding(2, 1), nn.Flatten(), dense()), {}),
    ],
)
def test_the_shape_is_found(factory, options):
    np.savez("images", x=IMAGE)
    assert vere_spec.verify(made(factory), box(4, "(<= Y_0 1000)"), **options).verdict == "violated"


@pytest.mark.parametrize(
    ("factory", "lines"),
    [
        (dense, 'inputs from "rows.csv" except target\ninput A in 0..1\ninput X_1 in 0..1'),
        (dense, 'inputs from "rows.csv" except target, d\ninput e in 0..1'),
        (dense, "input a, b in 0..1\none of c, d"),
        (Residual, 'inputs from "images.npz"'),
        (Residual, 'inputs in 0..1\nrule robust: decision is steady within 0.0001 of "images.npz"'),
    ],
)
def test_a_rule_file_gives_the_shape(factory, lines):
    np.savez("images", x=IMAGE)
    Path("rows.csv").write_text("a,b,c,d,target\n0,0,0,0,0\n1,1,1,1,1\n")
    Path("p.rules").write_text(f"{lines}\nrule low: Y_0 <= 1000")
    assert_holds(made(factory), "p.rules")
    Path("p.rules").write_text("inputs in 0..1\nrule low: Y_0 <= 1000")
    with pytest.raises(vere_spec.InputError, match="does not say how many inputs"):
        vere_spec.verify(made(factory), "p.rules")


def test_a_frames_columns_are_found_by_name():
    class Frame(np.ndarray):
        columns = ("id", "Heart Rate", "age")

    arrays = Arrays.of("data", (np.array([[7, 80, 30]]).view(Frame), [1]))
    rows = read_data(arrays, 2, Columns(inputs=("age", "heart_rate")))
    assert (rows.x.tolist(), rows.y.tolist()) == ([[30, 80]], [1])


def test_a_frame_is_read_as_a_csv_file_is():
    class Frame(np.ndarray):
        columns = ("name", "age", "pulse", "risk")

    frame = np.array([["Ann", 30, 80.5, "low"], ["Bo", 70, 99, "high"]], object).view(Frame)
    columns = Columns(("risk",), ("name",), ("pulse", "age"), ("high", "low"))
    for data in (frame, (np.array([[80.5, 30], [99, 70]]), np.array(["low", "high"]))):
        rows = read_data(Arrays.of("data", data), 2, columns)
        assert (rows.x.tolist(), rows.y.tolist()) == ([[80.5, 30], [99, 70]], [1, 0])
    with pytest.raises(vere_spec.InputError, match=r"2 column\(s\) beside 'risk', 'name', but the model takes 4"):
        read_data(Arrays.of("data", frame), 4, Columns(("risk",), ("name",), ("pulse", "age", "sex", "weight")))
    with pytest.raises(vere_spec.InputError, match=r"labels among yes, no: .*'low'"):
        read_data(Arrays.of("data", frame), 2, Columns(("risk",), ("name",), classes=("yes", "no")))


class Written(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.layers, self.body, self.calls = dense(), body, 0

    def forward(self, x):
        self.calls += 1
        return self.body(self, self.layers(x))


SCRIPTED = made(lambda: torch.jit.script(nn.ReLU()))


def through_a_view(_, y):
    kept = torch.zeros(2, 2)
    kept[0].copy_(y[0])
    return y * kept.tolist()[0][0]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            lambda _, y: y + 2000 if y[0, 0] > 500 else y,
            r"test_modules.py:\d+: lets Python see a value .* \(__bool__\)",
        ),
        (lambda _, y: y * y.max().item(), r"\(item\)"),
        (lambda _, y: y + y.data, r"\(data\)"),
        (lambda _, y: torch.tensor(y), r"\(tensor\)"),
        (lambda _, y: y + 2000 * len(y[y > 500]), r"\(__getitem__\)"),
        (lambda _, y: y + 2000 * len(torch.where(y > 500)[0]), r"\(where\)"),
        (lambda _, y: torch.as_tensor([y[0, 0], y[0, 1]]), r"\(as_tensor\)"),
        (lambda _, y: y + 2000 if SCRIPTED(y).max() > 500 else y, r"\(__bool__\)"),
        (through_a_view, r"\(tolist\)"),
        (lambda _, y: [y.view(-1).clamp_(max=500), y][1], r"test_modules.py:\d+: writes in place"),
        (lambda _, y: [y[:, :1], y.clamp_(max=500)][0] + 1, "writes in place"),
        (lambda self, y: y * self.calls, "keep a state"),
        (lambda _, y: functional.dropout(y), "random in evaluation mode"),
        (lambda _, y, outside=nn.Linear(2, 2): outside(y), "not registered"),  # noqa: B008
        (lambda _, y: torch.special.i0(y), "<Written>: cannot be exported to ONNX: .*aten::i0"),
        (lambda _, y: y.view(3), r"does not run on an input of shape \[1, 4\]: shape .* Pass example="),
        (lambda _, y: None, "returns no floating-point tensor"),
    ],
)
def test_what_no_graph_stands_for_is_refused(body, message, capfd):
    with pytest.raises(vere_spec.InputError, match=message):
        vere_spec.verify(made(partial(Written, body)), box(4))
    assert capfd.readouterr() == ("", "")


def test_writes_in_place_that_the_exporter_follows_are_taken():
    def body(_, y):
        first = y[:, :1]
        y[:, 1] += 2000
        y[:, 1] = y[:, 1].clamp(max=1000)
        return (0 * first + y[:, 1:]).view(-1).relu_()

    Path("r.rules").write_text("input a, b, c, d in 0..1\nrule r: Y_0 != 1000")
    assert vere_spec.verify(made(partial(Written, body)), "r.rules").verdict == "violated"


@pytest.mark.parametrize("is_exported", [torch.jit.is_tracing, lambda: torch.onnx.is_in_onnx_export()])
def test_a_module_that_asks_whether_it_is_exported_is_judged_as_it_runs(is_exported):
    def body(_, y):
        return y if is_exported() else y + 2000

    assert vere_spec.verify(made(partial(Written, body)), box(4)).verdict == "violated"


def test_a_module_may_check_its_inputs():
    class Checking(nn.Linear):
        def forward(self, x):
            assert (x >= 18).all()
            return super().forward(x)

    assert_holds(Checking(4, 2), box(4), example=ROW + 18)


def test_weights_that_cannot_change_are_named():
    module = made(lambda: nn.Sequential(parametrizations.spectral_norm(nn.Linear(4, 2))))
    middle = module.eval()(torch.full((4,), 0.5))[0].item()
    with pytest.raises(vere_spec.InputError, match=r"left alone: 0\.parametrizations\.weight\.original"):
        vere_spec.repair(module, box(4, f"(>= Y_0 {middle})"))


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        ({}, None, "or a torch.nn.Module, not a dict"),
        (dense().bfloat16(), None, "computes in torch.bfloat16"),
        (dense(), ROW[:, :3], r"does not run on an input of shape \[1, 3\]"),
        (dense(), (ROW, ROW[:2, 0]), "<data>: x holds 3 points, but y holds 2 labels"),
        (Embedded(), (ROW[:, 0].long(), ROW[:2, :2], ROW), "at most one array of labels"),
        (dense(), torch.utils.data.DataLoader(ROW), "it is a DataLoader"),
        (dense(), ROW / 0, "holds a NaN or an infinity"),
        (dense(), ROW[:0], "holds no points"),
    ],
)
def test_bad_objects_get_one_clear_error(model, data, message):
    with pytest.raises(vere_spec.InputError, match=message):
        vere_spec.repair(model, box(3 if isinstance(model, Embedded) else 4), data=data)


def test_what_a_module_cannot_become_is_refused():
    with pytest.raises(vere_spec.InputError, match="a module is written as"):
        vere_spec.repair(made(dense), box(4), output="fixed.safetensors")
    with pytest.raises(vere_spec.InputError, match="guard adds nodes"):
        vere_spec.repair(made(dense), box(4), method="guard")


def test_a_file_takes_arrays_as_it_takes_their_file_and_needs_no_torch():
    save_toy(Path("toy.onnx")), box(2)
    program = """
import sys, numpy as np, vere_spec
x = np.random.default_rng(0).random((50, 2))
np.savez("rows", x=x, y=(y := x.argmax(1)))
results = [vere_spec.check("toy.onnx", "toy.onnx", "p.vnnlib", data=data) for data in ("rows.npz", (x, y))]
assert results[0].drift.accuracy_after == results[1].drift.accuracy_after is not None and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("exporter", ["script", "dynamo"])
def test_a_file_with_folded_batch_norms_goes_back_into_its_module(exporter, shared):
    first = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(4, 12, 3, padding=1), nn.BatchNorm2d(12), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
    module, rng = nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(12, 10)), np.random.default_rng(0)
    module.load_state_dict(torch.load(shared / "exports" / f"torch_cnn_{exporter}.pt"))
    old = Model.load(shared / "exports" / f"torch_cnn_{exporter}.onnx")
    moved = {i: tuple(p + rng.normal(0, 0.1, p.shape) for p in old.network.parameters(i)) for i in old.network.layers}
    (new := old.with_network(old.network.with_parameters(moved))).save(Path("new.onnx"))
    x = rng.random((20, 1, 8, 8), np.float32)
    y = vere_spec.to_module("new.onnx", module)(torch.tensor(x)).detach().numpy()
    assert y == pytest.approx(new.runtime.replay(x), abs=1e-4)
    module[2] = nn.Tanh()
    with pytest.raises(vere_spec.InputError, match="still gives other outputs"):
        vere_spec.to_module("new.onnx", module)
    with pytest.raises(vere_spec.InputError, match="has layers of the shapes"):
        vere_spec.to_module("new.onnx", module[:-1])
