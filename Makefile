PYTHON ?= python3
BIN = .venv/bin
PEERS = .venv-peers/bin
# For `make bench`: where Flickr8k and the other data sets are, and flags for each benchmark, such as --device cuda.
DATA ?= data
FLAGS ?=

.PHONY: install demo test test-plain test-deepspeed test-slow test-open-clip test-gpu wheelhouse gpu-report lint peers bench

install: .venv/installed

.venv/installed: requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -r requirements.txt
	touch $@

demo: install
	$(BIN)/python train/contrastive.py

test: install .venv/deepspeed
	@$(MAKE) --no-print-directory --keep-going --jobs 2 test-plain test-deepspeed

test-plain: install
	$(BIN)/python -m pytest --quiet --numprocesses 2 --dist loadfile

test-deepspeed: .venv/deepspeed
	PYTHONPATH=$(CURDIR)/.venv/deepspeed $(BIN)/python -m pytest --quiet -m "deepspeed and not slow" \
		$$(grep -rl --include='test_*.py' mark.deepspeed tests)

# In a folder of its own, because Accelerate imports DeepSpeed in every run once it is installed.
.venv/deepspeed: | install
	DS_BUILD_OPS=0 $(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --target $@ \
		deepspeed==0.20.3 einops hjson msgpack ninja py-cpuinfo

test-slow: .venv/deepspeed
	PYTHONPATH=$(CURDIR)/.venv/deepspeed $(BIN)/python -m pytest --quiet -m slow

# open_clip needs torchvision, which the peers' environment has. Elsewhere these tests are skipped.
test-open-clip: peers
	$(PEERS)/python -m pytest --quiet -m "" tests/tasks/contrastive/test_open_clip.py

# On whatever accelerator is there. FLAGS=--pretend needs none.
test-gpu: install
	$(BIN)/python -m tests.device.report $(FLAGS)

# For a machine that has torch and no network. WHEEL_PYTHON and WHEEL_MACHINE describe that machine.
WHEEL_PYTHON ?= 3.12
WHEEL_MACHINE ?= x86_64
wheelhouse:
	rm -f wheelhouse/*.whl
	$(PYTHON) -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: --dest wheelhouse \
		--python-version $(WHEEL_PYTHON) --implementation cp -r benchmarks/wheelhouse.txt \
		$(foreach tag,_2_28 _2_27 _2_24 _2_17 2014,--platform manylinux$(tag)_$(WHEEL_MACHINE))
	du -sh wheelhouse

.venv-wheelhouse/installed: $(wildcard wheelhouse/*.whl)
	rm -rf .venv-wheelhouse
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-index --no-deps --no-compile \
		--target .venv-wheelhouse $^
	touch $@

# With a wheelhouse, on the machine's own Python and torch, which stay as they are. Otherwise in the peers' environment.
ifneq ($(wildcard wheelhouse/*.whl),)
gpu-report: .venv-wheelhouse/installed
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/.venv-wheelhouse $(PYTHON) -m benchmarks.gpu.report $(FLAGS)
else
gpu-report: peers
	$(PEERS)/python -m benchmarks.gpu.report $(FLAGS)
endif

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

peers: .venv-peers/installed

.venv-peers/installed: benchmarks/requirements.txt pyproject.toml
	test -x $(PEERS)/python || $(PYTHON) -m venv .venv-peers
	$(PEERS)/python -m pip install --quiet --disable-pip-version-check -r benchmarks/requirements.txt
	touch $@

# A benchmark whose data is missing says so, and the others still run.
bench: install peers
	@failed=0; run() { "$$@" $(FLAGS) || failed=1; }; \
	run $(PEERS)/python -m benchmarks.open_clip_peer --data $(DATA)/flickr8k/train; \
	run $(PEERS)/python -m benchmarks.last_blocks --data $(DATA)/flickr8k/train; \
	run $(PEERS)/python -m benchmarks.cached_loss --data $(DATA)/flickr8k/train; \
	run $(BIN)/python -m benchmarks.loss; \
	run $(BIN)/python -m benchmarks.exif; \
	run $(PEERS)/python -m benchmarks.paligemma; \
	run $(PEERS)/python -m benchmarks.chats_peer --data $(DATA)/daquar; \
	run $(PEERS)/python -m benchmarks.preferences_peer --data $(DATA)/daquar; \
	run $(PEERS)/python -m benchmarks.preferences_peer --data $(DATA)/daquar --kind text; \
	run $(BIN)/python -m benchmarks.mesh; \
	run $(BIN)/python -m benchmarks.engine_costs; \
	run $(BIN)/python -m benchmarks.same_step_costs --data $(DATA)/flickr8k/train; \
	$(PEERS)/python -m benchmarks.split_drift || failed=1; \
	$(PEERS)/python -m benchmarks.distillation --data $(DATA)/flickr8k/train || failed=1; \
	$(BIN)/python -m benchmarks.launches || failed=1; \
	$(BIN)/python -m benchmarks.search || failed=1; \
	$(BIN)/python -m benchmarks.serve || failed=1; \
	$(PEERS)/python -m benchmarks.interfaces.report || failed=1; \
	$(BIN)/python -m benchmarks.memory || failed=1; \
	$(PEERS)/python -m benchmarks.loader_peer --data $(DATA)/camera_photos || failed=1; \
	$(BIN)/python -m benchmarks.stream --data $(DATA)/camera_photos || failed=1; \
	exit $$failed
