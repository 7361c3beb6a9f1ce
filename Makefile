PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: demo test compat lint benchmark

demo: .venv/demo-installed
	mkdir -p demo-output
	cd demo-output && "$(BIN)/python" ../examples/quickstart.py
	@echo "Those commands are in $(BIN). To have them on your path: source .venv/bin/activate"

test: .venv/dev-installed
	"$(BIN)/pytest" -n 2 --dist loadfile

compat: .venv-compat/installed
	.venv-compat/bin/pytest -n 2 --dist loadfile compat

lint: .venv/dev-installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

benchmark: .venv/dev-installed
	"$(BIN)/python" -m benchmarks.speed

.venv/%-installed: pyproject.toml
	test -d .venv || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --editable ".[$*]"
	touch $@

# Apart from .venv, so that these libraries' pins do not decide what the other tests run on.
.venv-compat/installed: pyproject.toml
	test -d .venv-compat || $(PYTHON) -m venv .venv-compat
	.venv-compat/bin/python -m pip install --quiet --editable ".[compat]"
	touch $@
