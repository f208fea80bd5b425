# Every target but clean first builds the environment, if it is missing or out of date.
PYTHON ?= python3
ENV := .env
READY := $(ENV)/.ready
# Packages come without bytecode, which each of the tests' many processes would compile again.
RUN := PATH="$(CURDIR)/$(ENV)/bin:$$PATH" PYTHONNOUSERSITE=1 PYTHONDONTWRITEBYTECODE=
PYTEST := $(RUN) python -m pytest
PARALLEL := -n auto --maxprocesses 4 --dist worksteal

.PHONY: demo test test-slow test-all lint docs env clean
.PHONY: bench bench-gpu bench-memory bench-ranks bench-growth
.NOTPARALLEL:

demo: $(READY)
	$(RUN) python examples/lynx_hare.py $(ARGS)

# Tests marked mpi run serially, because a job under mpiexec needs the cores to itself.
# With ARGS, each target runs one pytest process, as in make test ARGS="-k events".
test: $(READY)
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PYTEST) -m "not slow and not mpi" $(PARALLEL)
	$(PYTEST) -m "mpi and not slow"
endif

test-slow: $(READY)
ifdef ARGS
	$(PYTEST) -m slow $(ARGS)
else
	$(PYTEST) -m "slow and not mpi" $(PARALLEL)
	$(PYTEST) -m "mpi and slow"
endif

test-all: test $(if $(ARGS),,test-slow)

docs: $(READY)
	$(RUN) mkdocs build --strict $(ARGS)

lint: $(READY)
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy pnode
	$(RUN) lint-imports

# Only this target needs torchode and diffrax, and JAX is a large download.
bench: $(READY)
	$(RUN) python -m pip install --quiet torchode==1.0.1 diffrax==0.7.2
	$(RUN) python benchmarks/training_step.py $(ARGS)

bench-gpu: $(READY)
	$(RUN) python benchmarks/gpu.py $(ARGS)

bench-memory: $(READY)
	$(RUN) python benchmarks/memory.py $(ARGS)

bench-ranks: $(READY)
	$(RUN) python benchmarks/ranks.py $(ARGS)

bench-growth: $(READY)
	$(RUN) python benchmarks/growth.py $(ARGS)

env: $(READY)

$(READY): environment.yml ci/make_env.py
	$(PYTHON) -m pip install --quiet --upgrade --target .bootstrap "py-rattler>=0.30,<0.31" PyYAML
	PYTHONPATH=.bootstrap $(PYTHON) ci/make_env.py environment.yml $(ENV)
	$(RUN) python -m pip install --quiet --no-deps --no-build-isolation --editable .
	rm -rf .bootstrap
	touch $@

clean:
	rm -rf $(ENV) .bootstrap output site
