"""Holds the import rules between the core, adapters and sinks."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FRAMEWORKS = {"fastai", "fastcore", "lightning", "pytorch_lightning", "ignite", "transformers"}
TRACKERS = {"mlflow", "wandb", "aim", "tensorboard"}
PACKAGES = {path.name for path in ROOT.glob("*/hookbus_*")}
FORBIDDEN = {
    "hookbus": FRAMEWORKS | TRACKERS,
    "adapters": TRACKERS,
    "sinks": FRAMEWORKS | {"torch"},
}


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("layer", FORBIDDEN)
def test_no_import_crosses_a_layer(layer):
    files = list((ROOT / layer).rglob("*.py"))
    assert files
    for file in files:
        for name in imports(file):
            package = name.partition(".")[0]
            assert package not in FORBIDDEN[layer] | (PACKAGES - set(file.parts)), (file, name)
            assert layer == "hookbus" or package != "hookbus" or "._" not in name, (file, name)
