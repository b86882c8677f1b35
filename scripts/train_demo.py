"""Train the demo's collision-avoidance network, and write it with its property and domain to `specs/demo`.

The inputs are an intruder's position (km) and velocity (km/min) relative to our aircraft, which flies along +x. The
labels come from a rule: turn away if the intruder will pass within 1 km in the next 30 seconds. Like real flight logs,
the training set has hardly any very close encounters, and that is where the network fails.
"""

from pathlib import Path

import numpy as np
import onnx
import torch

from vere_spec.network.nnet import dense_model

FOLDER = Path(__file__).resolve().parents[1] / "specs" / "demo"
NAMES = ("distance ahead, km", "distance to the left, km", "relative speed ahead, km/min", "to the left, km/min")
AIRSPACE = np.array([[0, -4, -12, -4], [8, 4, 0, 4]], float)
HEAD_ON = np.array([[0.2, -0.6, -12, -1], [2.5, 0.6, -5, 1]])


def advisories(x: np.ndarray) -> np.ndarray:
    position, velocity = x[:, :2], x[:, 2:]
    minutes = np.clip(-(position * velocity).sum(axis=1) / (velocity**2).sum(axis=1), 0, 0.5)
    closest = position + minutes[:, None] * velocity
    return np.where(np.linalg.norm(closest, axis=1) > 1, 0, np.where(closest[:, 1] < 0, 1, 2))


def train() -> list[tuple[np.ndarray, np.ndarray]]:
    torch.manual_seed(0)
    x = np.random.default_rng(0).uniform(*AIRSPACE, (4000, 4))
    x = x[np.linalg.norm(x[:, :2], axis=1) > 2]
    centre, radius = AIRSPACE.mean(axis=0), (AIRSPACE[1] - AIRSPACE[0]) / 2
    inputs, labels = torch.tensor((x - centre) / radius, dtype=torch.float32), torch.tensor(advisories(x))
    layers = [torch.nn.Linear(*sizes) for sizes in ((4, 32), (32, 32), (32, 32), (32, 3))]
    network = torch.nn.Sequential(*[part for layer in layers for part in (layer, torch.nn.ReLU())][:-1])
    optimiser = torch.optim.AdamW(network.parameters(), 3e-3)
    for _ in range(600):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(network(inputs), labels).backward()
        optimiser.step()
    (weight, bias), *rest = [(layer.weight.detach().numpy(), layer.bias.detach().numpy()) for layer in layers]
    return [(weight / radius, bias - weight @ (centre / radius)), *rest]


def vnnlib(comment: str, box: np.ndarray, bad_case: list[str]) -> str:
    lines = [f"; {comment}", *(f"(declare-const X_{i} Real) ; {name}" for i, name in enumerate(NAMES))]
    lines += [f"(declare-const Y_{i} Real) ; {name}" for i, name in enumerate(("stay", "left", "right")) if bad_case]
    for i, (lower, upper) in enumerate(box.T):
        lines += [f"(assert (>= X_{i} {lower:g}))", f"(assert (<= X_{i} {upper:g}))"]
    return "\n".join(lines + bad_case) + "\n"


if __name__ == "__main__":
    onnx.save(dense_model(train()), FOLDER / "avoid.onnx")
    stays = ["(assert (>= Y_0 Y_1))", "(assert (>= Y_0 Y_2))"]
    bad_case = "The bad case: a close, head-on intruder, and staying on course has the highest score."
    (FOLDER / "head_on.vnnlib").write_text(vnnlib(bad_case, HEAD_ON, stays))
    (FOLDER / "airspace.vnnlib").write_text(vnnlib("Every input that the network can meet.", AIRSPACE, []))
