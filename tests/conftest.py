import os
from pathlib import Path

import pytest
from hypothesis import settings
from models import save_toy
from properties import declarations, write_threshold

from vere_spec.spec.vnnlib import read_property

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of benchmark files beside the checkout: optional for developers, required in CI."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{folder} is missing")
    return folder


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def toys(tmp_path, in_tmp_path):
    """The working folder, with toy.onnx, a property that it keeps and one that it violates."""
    save_toy(tmp_path / "toy.onnx")
    write_threshold(tmp_path / "safe.vnnlib", 2)
    write_threshold(tmp_path / "unsafe.vnnlib", 0.99)
    return tmp_path


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """Reads a body that starts on line 2, below the declarations."""
    path = tmp_path_factory.mktemp("properties") / "p.vnnlib"

    def read(body, inputs=2, reader=read_property):
        path.write_text(f"{declarations(inputs) if inputs else ''}\n{body}", encoding="utf-8")
        return reader(path)

    return read


@pytest.fixture
def saved(tmp_path):
    def saved(content, name="file.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return saved
