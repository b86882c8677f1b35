"""scikit-learn's models, as `to_onnx` writes them by default: each is falsified, repaired and proved."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from properties import write_property
from skl2onnx import to_onnx
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, OneHotEncoder, StandardScaler
from sklearn.svm import SVC

import vere_spec
from vere_spec.errors import InputError

pytestmark = [
    pytest.mark.usefixtures("in_tmp_path"),
    pytest.mark.filterwarnings("ignore:Stochastic Optimizer", "ignore:Attribute `prob"),
]

RNG = np.random.default_rng(0)
X = np.column_stack([RNG.integers(1, 4, 600), RNG.normal(size=(600, 3))]).astype(np.float32)
VALUE = X @ [0.5, 1, -1, 0.5] - 1 + RNG.normal(0, 0.5, 600)
TWO, THREE = (VALUE > 0).astype(int), np.digitize(VALUE, [-0.7, 0.7])
LOWER, UPPER = [1, -1, -1, 0], [3, 1, 1, 0]
SMALL = {"hidden_layer_sizes": 12, "max_iter": 60, "learning_rate_init": 0.02, "random_state": 0}
COLUMNS = make_column_transformer((OneHotEncoder(), [0]), remainder=StandardScaler())

MODELS = {
    "binary MLP": (make_pipeline(StandardScaler(), MLPClassifier(**SMALL)), TWO),
    "MLP with string labels": (MLPClassifier(**SMALL), np.array(["low", "mid", "top"])[THREE]),
    "MLP regressor": (make_pipeline(MinMaxScaler(), MLPRegressor(**SMALL)), VALUE),
    "binary logistic": (LogisticRegression(), TWO),
    "logistic": (make_pipeline(StandardScaler(), LogisticRegression()), THREE),
    "ridge": (make_pipeline(SimpleImputer(), PCA(), Ridge()), VALUE),
    "one-hot column": (make_pipeline(COLUMNS, MLPClassifier(**SMALL)), TWO),
}


def run(path, x):
    return onnxruntime.InferenceSession(path).run(None, {"X": x.astype(np.float32)})


def last_outputs(path, x):
    found = run(path, x)[-1]
    return np.array([list(row.values()) for row in found]) if isinstance(found, list) else found


@pytest.mark.parametrize("name", MODELS)
def test_a_default_export_is_repaired_and_keeps_its_labels_and_maps(name, tmp_path):
    estimator, target = MODELS[name]
    onnx.save(to_onnx(estimator.fit(X, target), X[:1]), "m.onnx")
    np.savez("rows.npz", x=X)
    inside = np.random.default_rng(1).uniform(LOWER, UPPER, (3000, 4))
    inside[:, 0] = inside[:, 0].round()
    y = last_outputs("m.onnx", inside)
    limit = np.quantile(y[:, -1], 0.9995)
    prop = write_property(tmp_path / "p.vnnlib", LOWER, UPPER, y.shape[1], f"(>= Y_{y.shape[1] - 1} {limit:.7f})")
    result = vere_spec.repair("m.onnx", prop, data="rows.npz", output="new.onnx")
    assert (result.status, result.verdict) == ("repaired", "holds"), result.message
    assert last_outputs("new.onnx", inside)[:, -1].max() < limit
    if y.shape[1] > 1:
        labels, maps = run("new.onnx", X)
        assert labels.tolist() == [max(row, key=row.get) for row in maps]
        assert last_outputs("new.onnx", X).sum(axis=1) == pytest.approx(1, abs=1e-6)
        assert result.drift.decision_from == "the model's own label"
        assert (labels == run("m.onnx", X)[0]).mean() > 0.95


@pytest.mark.parametrize(
    ("estimator", "kind"), [(RandomForestClassifier(3), "tree ensemble"), (SVC(), "support vector")]
)
def test_another_kind_of_model_is_called_by_its_name(estimator, kind, tmp_path):
    onnx.save(to_onnx(estimator.fit(X, TWO), X[:1]), "m.onnx")
    safe, unsafe = (write_property(tmp_path / f"{n}.vnnlib", LOWER, UPPER, 2, f"(>= Y_1 {n})") for n in (99, 0.9))
    assert f"no neural network but a {kind}" in vere_spec.verify("m.onnx", safe, attack=False).properties[0].reason
    with pytest.raises(InputError, match=f"no neural network but a {kind}"):
        vere_spec.repair("m.onnx", unsafe)


def test_a_confident_classifier_is_proved_monotone_by_its_logits():
    model = MLPClassifier(**SMALL | {"hidden_layer_sizes": (12, 6)}).fit(X, np.digitize(X @ [0.5, 1, -1, 0.5], [1]))
    onnx.save(to_onnx(model, X[:1]), "m.onnx")
    Path("r.rules").write_text("inputs in -3..3\nrule r: Y_0 falls with X_1\n")
    steps = []
    (result,) = vere_spec.verify("m.onnx", "r.rules", threads=1, progress=lambda step, _: steps.append(step)).properties
    assert result.verdict == "holds" and result.branches < 30_000
    assert any(step.startswith("Proving the rule 'r': ") for step in steps)
