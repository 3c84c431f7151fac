VENV ?= .venv
# pip, conda, or auto: pip unless the directory holds a conda environment
STACK ?= auto
BIN := $(VENV)/bin
READY := $(VENV)/.ready-$(STACK)

.PHONY: test test-slow test-onedl demo benchmark docs lint $(VENV)

test: $(READY)
	$(BIN)/python -m pytest

test-slow: $(READY)
	$(BIN)/python -m pytest -m slow

# The onedl fork has the same import names, so it goes in a directory that comes first on the path.
# Its dependencies go there too, because imaug would downgrade the environment's OpenCV.
test-onedl: $(READY)
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(VENV)/onedl \
		onedl-mmdetection==3.5.1 onedl-mmengine==0.10.12 \
		imaug imageio lazy-loader scikit-image tifffile
	PYTHONPATH=$(abspath $(VENV)/onedl) $(BIN)/python -m pytest $(TESTS)

demo: $(READY)
	$(BIN)/mmdet-diou demo

benchmark: $(READY)
	$(BIN)/python -m benchmarks

docs: $(READY)
	$(BIN)/python -m scripts.reference_pages

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/codespell

$(VENV): $(READY)

$(READY): setup.cfg .python-version scripts/create_env.sh scripts/install_mmdet.py
	bash scripts/create_env.sh $(VENV) $(STACK)
	touch $@
