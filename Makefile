VENV := .venv
PYTHON := $(VENV)/bin/python
# Runs a command with an engine and the stand-in bases at hand, installing and starting what is missing.
WITH_ENGINE := $(PYTHON) -m tests.support.services

.PHONY: demo test test-unit lint

demo: $(VENV)/ready
	$(WITH_ENGINE) --standin wheels -- $(VENV)/bin/rocmimg build trl --arch gfx942 \
		--base localhost/rocmimg-standin:wheels --source pypi:trl==1.9.0 --network host -t localhost/rocmimg-demo:trl

test: lint
	$(WITH_ENGINE) --everything -- $(PYTHON) -m pytest $(PYTEST_ARGS)

test-unit: $(VENV)/ready
	$(PYTHON) -m pytest tests/unit -q -n 2

lint: $(VENV)/ready
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/ready: pyproject.toml requirements-dev.txt
	sh tests/support/make-venv.sh $(VENV)
	touch $@
