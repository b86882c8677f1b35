import json

import numpy as np
import pytest
from commands import command
from models import SLIDES, save_dense, save_points

from vere_spec.api.watermarks import watermark
from vere_spec.errors import InputError


@pytest.fixture
def slides(in_tmp_path):
    return save_dense("m.onnx", SLIDES)


def test_the_papers_costs(shared):
    files = shared / "minimal/watermarked_mnist.onnx", shared / "minimal/watermarks.npz"
    result = watermark(*files, together=100, data=shared / "backdoor/mnist_test.npz")
    marks = result.sets[0]
    assert result.mean_cost == pytest.approx(0.342146, abs=1e-6)
    assert marks.together.cost == pytest.approx(2.176320, abs=1e-6)
    assert marks.resilience < marks.mean_cost < marks.max_cost == marks.together.lower_bound
    assert marks.together.accuracy < marks.mean_accuracy < result.accuracy == pytest.approx(96.84)
    assert watermark(*files, norm="l1").mean_cost == pytest.approx(27.952, abs=1e-3)


@pytest.mark.parametrize("last", [None, "Softmax"])
@pytest.mark.parametrize(("norm", "costs"), [("linf", [1, 1 / 3]), ("l1", [2, 1])])
def test_sets_stand_side_by_side(slides, last, norm, costs):
    """The hidden values are (0, 2) and (1, 2)."""
    sets = save_points("a.npz", [[3, 4]], [1]), save_points("b.npz", [[1, 0]])
    result = watermark(save_dense(slides, SLIDES, last=last), *sets, norm=norm, together=1)
    assert [marks.resilience for marks in result.sets] == pytest.approx(costs)
    assert [marks.together.cost for marks in result.sets] == pytest.approx(costs)
    assert result.mean_cost == pytest.approx(np.mean(costs))


def test_marks_that_are_absent_or_cannot_be_removed(slides):
    model = save_dense(slides, [SLIDES[0], (SLIDES[1][0], [0.5, 0])])
    marks = watermark(model, save_points("a.npz", [[3, 4], [0, 0]], [0, 0]), together=2).sets[0]
    assert [mark.cost for mark in marks.marks] == [0, None]
    assert (marks.carried, marks.resilience, marks.together.cost) == (1, 0, None)


def test_a_timeout_keeps_the_single_costs(slides):
    result = watermark(slides, save_points("a.npz", [[3, 4]]), norm="l1", together=1, timeout=1e-9)
    assert (result.exit_code, result.mean_cost, result.sets[0].together.cost) == (3, 2, None)


@pytest.mark.parametrize(
    ("y", "last", "options", "message"),
    [
        ([7], None, {}, "classes are 0 to 1"),
        ([1], None, {"together": 2}, "--together"),
        (None, None, {"data": "a.npz"}, "no true labels"),
        ([1], "Relu", {}, "not linear"),
    ],
)
def test_bad_input_is_named(slides, y, last, options, message):
    with pytest.raises(InputError, match=message):
        watermark(save_dense(slides, SLIDES, last=last), save_points("a.npz", [[3, 4]], y), **options)


def test_the_command(slides):
    save_points("a.npz", [[3, 4]], [1])
    save_points("[b].npz", [[1, 0]])
    words = "watermark", "m.onnx", "a.npz", "[b].npz", "--together", "1", "--data", "a.npz"
    assert command(*words).stdout.splitlines()[2].split() == ["a.npz", "[b].npz"]
    assert json.loads(command(*words, "--json").stdout)["mean_cost"] == pytest.approx(2 / 3)
