"""Import the libraries once, before any rank is forked, and only if a test needs them."""

import importlib

import pytest

import harness.libraries  # noqa: F401

MODULES = (
    "lightning.pytorch",
    "pytorch_lightning",
    "peft",
    "transformers.trainer",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "t5")),
)


@pytest.fixture(autouse=True, scope="session")
def _import_libraries():
    for name in MODULES:
        importlib.import_module(name)
