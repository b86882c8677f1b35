import os
from pathlib import Path

import pytest
from hypothesis import settings
from models import save_toy
from properties import write_threshold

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
