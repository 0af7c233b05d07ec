# Every target first builds .venv if it is missing or out of date, with the Python in .python-version.
BIN := .venv/bin
READY := .venv/.ready
# uv finds or downloads that Python. If uv is not installed, any python3 installs it into .uv.
UV ?= $(or $(shell command -v uv),.uv/bin/uv)

.PHONY: notebooks test lab figures reproduce benchmark lint lint-js store-notebooks constraints

notebooks: $(READY)  ## run every notebook top to bottom; the executed copies go to runs/notebooks
	$(BIN)/python scripts/run_notebooks.py

test: $(READY)  ## two workers of one thread each, since few tests can keep two threads busy
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses 2 --dist worksteal

lab: $(READY)
	$(BIN)/jupyter lab notebooks

figures: $(READY)
	$(BIN)/hexp figures
	$(BIN)/python scripts/update_docs.py

reproduce: $(READY)  ## compute the rows of the standard preset that figures/data lacks; takes hours without a GPU
	$(BIN)/hexp reproduce --preset standard

benchmark: $(READY)  ## timings; run it on an idle machine. PARTS=model runs one benchmark
	PYTHONPATH=scripts $(BIN)/python -m benchmark $(PARTS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-js:  ## the only target that needs Node.js
	npm install --silent --engine-strict --no-package-lock
	npx eslint hexp

store-notebooks: $(READY)  ## run the notebooks and keep their outputs, ready to commit
	$(BIN)/python scripts/run_notebooks.py --in-place

constraints: | $(UV)  ## pin the latest release of every library
	$(UV) pip compile pyproject.toml --quiet --extra dev --upgrade --no-annotate --no-emit-package hexp-nlp \
		--custom-compile-command "make constraints" --output-file constraints.txt

$(READY): pyproject.toml constraints.txt .python-version | $(UV)
	$(BIN)/python --version 2>/dev/null | grep -qF "Python $$(cat .python-version)." || $(UV) venv --quiet --clear --seed
	$(UV) pip install --quiet --python .venv --compile-bytecode --constraint constraints.txt --editable ".[dev]"
	touch $@

.uv/bin/uv:
	python3 -m venv .uv
	.uv/bin/python -m pip install --quiet uv
