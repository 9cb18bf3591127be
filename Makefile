# Each target makes the virtual environment that it needs. `make help` lists them.
PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-peers/bin
LOCK := requirements-dev.txt
LOWEST ?= .venv-lowest
CLEAN := $(BIN)/python -m scripts.clean_outputs && $(BIN)/nbdev-clean
QUARTO := scripts/with_quarto.sh
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Importing fastai warns about torch.jit.script, which would end up in stored outputs
export PYTHONWARNINGS := ignore:`torch.jit.script`:FutureWarning

.PHONY: help lock demo test lint outputs export check docs tutorials bench gpu-check package lowest

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 12

.venv/.ready: $(LOCK) settings.ini pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --requirement $(LOCK) --editable .
	touch $@

# tsai goes in without its requirements: the tests use only its models, and its pins would downgrade torch and fastai
lock: ## Resolve the development environment anew from settings.ini, and write requirements-dev.txt
	$(PYTHON) -m venv --clear .venv-lock
	.venv-lock/bin/python -m pip install --quiet --no-compile --editable ".[dev]"
	.venv-lock/bin/python -m pip install --quiet --no-compile --no-deps "tsai>=1.0.1,<2"
	.venv-lock/bin/python -m scripts.lock > $(LOCK)
	rm -r .venv-lock

# Peers get an environment of their own, which sees the main one so that torch is installed once
.venv-peers/.ready: .venv/.ready benchmarks/requirements.txt benchmarks/requirements-no-deps.txt
	test -x $(PEERS)/python || $(BIN)/python -m venv .venv-peers
	$(BIN)/python -c "import sysconfig; print(f'import site; site.addsitedir({sysconfig.get_path(\"purelib\")!r})')" \
		> "$$($(PEERS)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/main_environment.pth"
	$(PEERS)/python -m pip install --quiet -r benchmarks/requirements.txt
	$(PEERS)/python -m pip install --quiet --no-deps -r benchmarks/requirements-no-deps.txt
	touch $@

demo: .venv/.ready ## Train one model four ways; FOLDER=path uses your recordings
	$(BIN)/varlen-demo $(if $(FOLDER),"$(FOLDER)")

# The tests run the guides and the reference pages, and nbdev-test the other notebooks
test: .venv/.ready ## Run the tests and the notebooks
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist loadfile
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test --n-workers 2 --skip-folder-re '^([_.]|tutorials|reference)'

# tensordict needs a newer torch than our lowest, so the tests that import it are left out
lowest: ## Run the tests at the lowest versions that settings.ini allows; LOWEST=path uses an environment that is there
	test -x $(LOWEST)/bin/python || $(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet $$($(LOWEST)/bin/python -m scripts.lowest)
	OMP_NUM_THREADS=1 $(LOWEST)/bin/python -m pytest --quiet \
		$$(grep -rlE --include='*.py' '^(import|from) (tensordict|tests.dict_toys)' tests | sed 's/^/--ignore=/')

lint: .venv/.ready ## Run ruff on all code, and mypy and import-linter on the package
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

outputs: .venv/.ready ## Run the notebook NB=path, or all, and store the outputs
	OMP_NUM_THREADS=1 $(BIN)/nbdev-test $(NB) --save --n-workers 2
	$(CLEAN)

export: .venv/.ready ## Write the modules and the README from the notebooks
	$(BIN)/ruff format --quiet
	$(CLEAN)
	$(BIN)/nbdev-export
	$(BIN)/python -m scripts.readme

check: .venv/.ready ## Fail if the modules or the README differ from their notebooks, or a stored output is unfit
	$(BIN)/python -m scripts.check_notebooks

# With several workers Quarto sets the site up anew for each page, which takes twice the time
docs: .venv/.ready ## Build the site in _docs, and check its links
	PYTHONPATH=$(CURDIR) $(QUARTO) $(BIN)/nbdev-docs --n-workers 1
	$(BIN)/python -m scripts.check_site _docs

tutorials: .venv-peers/.ready ## Run every guide, also those that need outside data; SAVE=1 stores their outputs
	$(PEERS)/python $(BIN)/nbdev-test nbs/tutorials --flags tutorial --n-workers 0 $(if $(SAVE),--save)
	$(if $(SAVE),$(CLEAN))

bench: .venv-peers/.ready ## Run the benchmarks, or those in NAMES, and write benchmarks/results
	$(PEERS)/python -m benchmarks $(NAMES)
	$(MAKE) outputs NB=nbs/benchmarks.ipynb

gpu-check: .venv/.ready ## Run the contract tests and the training benchmark on this machine's accelerator
	$(BIN)/python -m benchmarks.gpu_check

package: .venv/.ready ## Install the wheel, the sdist and the git checkout elsewhere, and run the demo from each
	$(BIN)/python -m scripts.check_package
