PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Lab tests mostly wait, so more of them than there are cores can run at once.
LAB_JOBS ?= 4
QUICK := planning pool/test_fitting.py pilot/test_pilot_program.py docs/test_docs.py \
	backends/kubernetes/test_kubernetes_pods.py backends/kubernetes/test_kubernetes_reading.py
PROGRAMS := chromium fonts-dejavu-core git nginx openssl postgresql
# The tests start their own PostgreSQL. This file keeps the package from making and starting one.
NO_CLUSTER := /etc/postgresql-common/createcluster.d/pilot-provisioner-tests.conf

.PHONY: demo demo-jupyter test quick unit lint lab-images lab-test bench bench-efficiency bench-fair-share bench-ledger bench-pilot-start bench-planning bench-session-start bench-simulator mutants chaos cgroup-v2 install-check programs constraints

demo: $(READY)  ## real jobs in real pilots; needs root
	$(BIN)/python -m lab demo

demo-jupyter: $(READY)  ## JupyterHub on pilots, for a browser on this machine, until Ctrl-C; needs root
	$(BIN)/python -m lab.demo_jupyter

test: $(READY)  ## everything; needs root. The lab's images are built while the first checks run
	@# The tests start our programs hundreds of times, also where Python is told to write no byte code.
	$(BIN)/python -m compileall -q provisioner backends lab
	$(MAKE) -j3 lab-images lint unit
	$(MAKE) lab-test

quick: $(READY)  ## sizing, matching, planning and what pilots are told, in seconds
	$(BIN)/pytest -q $(addprefix tests/unit/,$(QUICK))

unit: $(READY)  ## all tests that need no lab
	$(BIN)/pytest -q -n 2 tests/unit

lint: $(READY)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

lab-images: $(READY) programs
	$(BIN)/python -m lab prepare

lab-test: lab-images
	$(BIN)/python -m lab run $(BIN)/pytest -q -n $(LAB_JOBS) --dist worksteal --durations 10 tests/lab

bench: $(READY)  ## speed and memory at scale; needs root, and the lab to itself
	$(BIN)/python -m lab run $(BIN)/python -m benchmarks.scale $(OPTIONS)

bench-efficiency: $(READY)  ## simulated wait and waste, beside the peers'; redraws the figure in the docs
	$(BIN)/python -m benchmarks.efficiency $(OPTIONS)

bench-fair-share: $(READY)  ## simulated waits of small submitters, beside the last release's rule
	$(BIN)/python -m benchmarks.fair_share

bench-ledger: $(READY)  ## a year's ledger: its size, its reports, and its CPU beside a cycle's; needs root
	$(BIN)/python -m lab run $(BIN)/python -m benchmarks.ledger $(OPTIONS)

bench-pilot-start: $(READY)  ## the time to a pilot's slot, also in a job's image; needs root
	$(BIN)/python -m lab run $(BIN)/python -m benchmarks.pilot_start

bench-planning: $(READY)  ## the CPU time of a plan, beside the last release's; needs root
	$(BIN)/python -m benchmarks.planning

bench-session-start: $(READY) programs  ## from JupyterHub's Start button to a cell's result; needs root
	$(BIN)/python -m lab run $(BIN)/python -m benchmarks.session_start $(OPTIONS)

bench-simulator: $(READY)  ## the CPU time of `simulate`, beside the last release's; needs root
	$(BIN)/python -m benchmarks.simulator

mutants: $(READY)  ## how many deliberate faults in the planner its tests find; slow
	$(BIN)/pip install -q -c constraints.txt -e '.[mutation]'
	$(BIN)/python -m benchmarks.mutants

chaos: $(READY)  ## faults, with jobs flowing; needs root, and the lab to itself unless OPTIONS="--backend slurm"
	$(BIN)/python -m lab run $(BIN)/python -m benchmarks.chaos $(OPTIONS)

cgroup-v2: $(READY)  ## the demo and the tests of overruns, in a QEMU guest; needs root, and is slow
	$(BIN)/python -m lab guest

install-check: $(READY)  ## follows docs/install.md in clean Debian trees, from a wheel and a git URL; needs root
	$(BIN)/python -m lab run $(BIN)/python -m lab.install_check $(OPTIONS)

programs:  ## those that the tests need on the host; the lab fetches its own
	@dpkg -s $(PROGRAMS) >/dev/null 2>&1 || { apt-get update -q && \
		mkdir -p $(dir $(NO_CLUSTER)) && echo 'create_main_cluster = false' > $(NO_CLUSTER) && \
		had_nginx=$$(ls /usr/sbin/nginx 2>/dev/null || true) && \
		DEBIAN_FRONTEND=noninteractive apt-get install -qy --no-install-recommends $(PROGRAMS) && \
		if [ -z "$$had_nginx" ]; then update-rc.d nginx disable && service nginx stop; fi; }

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
		"Python 3.11 or later is needed; name one, as in: make PYTHON=python3.11 $(MAKECMDGOALS)")'
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null || \
		{ apt-get update -q && apt-get install -qy $(notdir $(PYTHON))-venv; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev,eks]'
	touch $@

constraints:  ## pins what .venv has now
	$(BIN)/pip freeze --exclude-editable > constraints.txt
