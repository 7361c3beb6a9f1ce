"""The manual names all that is public, and built-ins use nothing else.

import-linter, in `make lint`, holds the layers and which modules are imported.
"""

import ast
import importlib
import inspect
import re
from pathlib import Path

import pytest

import hookbus
from hookbus.adapterkit import Adapter, RateSearch
from support import processes

ROOT = processes.TESTS.parent
PAGES = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
MANUAL = " ".join(re.findall(r"```.*?```|`[^`]+`", PAGES, re.DOTALL))
PACKAGES = ["adapterkit", "lr", "media", "plugins", "sinkkit", "testing", "torchkit"]
PUBLIC = ["hookbus", *(f"hookbus.{name}" for name in (*PACKAGES, "errors", "loop", "patching"))]


def undocumented(names):
    return [name for name in names if not re.search(rf"\b{name}\b", MANUAL)]


def members(cls):
    return [name for name in dir(cls) if not name.startswith("_")]


@pytest.mark.parametrize("module", PUBLIC)
def test_each_public_name_exists_and_is_in_the_manual(module):
    loaded = importlib.import_module(module)
    assert all(hasattr(loaded, name) for name in loaded.__all__)
    assert undocumented(loaded.__all__) == []


@pytest.mark.parametrize("cls", [Adapter, RateSearch, hookbus.Loop])
def test_each_member_of_a_contract_is_in_the_manual(cls):
    assert undocumented(members(cls)) == []


def test_a_bus_shows_only_its_documented_members():
    documented = "close closed flush id log log_artifact log_params log_tags path step wrap"
    assert members(hookbus.Bus()) == documented.split()


def test_an_adapter_is_a_whole_loop():
    assert set(members(hookbus.Loop)) <= set(members(Adapter))


def names_used(file):
    """Yield each module of the core that a file takes a name from, with that name."""
    tree, modules = ast.parse(file.read_text()), {"hookbus": "hookbus"}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "hookbus":
            for alias in node.names:
                value = getattr(importlib.import_module(node.module), alias.name, None)
                if inspect.ismodule(value):
                    modules[alias.asname or alias.name] = value.__name__
                else:
                    yield node.module, alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in modules:
            yield modules[node.value.id], node.attr


def test_built_ins_use_public_names_only():
    roots = ("adapters", "sinks", "hookbus/plugins", "examples")
    used = {
        use for root in roots for file in Path(ROOT, root).rglob("*.py") for use in names_used(file)
    }
    assert len(used) > 80
    for module, name in used:
        if module not in ("hookbus.records", "hookbus.hookspecs") and ".plugins." not in module:
            assert module in PUBLIC and name in importlib.import_module(module).__all__, name
