# Every target does its own set-up, in .venv (tox) and .tox (the environments of tox.ini).
# It needs Python 3.11 or later and a C++ compiler.

PYTHON ?= python3
TOX := .venv/bin/tox

.PHONY: help env demo docs test test-all ascend-report dist format clean

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-13s %s\n", $$1, $$2 }' Makefile

$(TOX):
	$(PYTHON) -m venv .venv
	.venv/bin/python -m pip install --quiet tox

env: $(TOX) ## Set up .tox/cpu with both packages, and compile the C++ that changed
	@echo "Setting up. The first time, this installs torch and compiles the kernels."
	@$(TOX) run --quiet -e cpu --override testenv:cpu.commands=

demo: env ## Run a language model through Kitchen, and time the kernels
	@.tox/cpu/bin/kitchen demo

docs: $(TOX) ## Build the documentation as a site, in build/site
	$(TOX) run --quiet -e docs
	@echo "Open build/site/index.html"

test: $(TOX) ## Run every check that needs no further tool
	@$(TOX) run-parallel --parallel-no-spinner; status=$$?; \
	echo "Left out, for make test-all:" $$($(TOX) list --no-desc -m extended); \
	echo "Left out, for a machine with a GPU or an NPU: cuda uc-gpu ascend"; \
	exit $$status

test-all: $(TOX) ## Also run the slow checks, and those that need qemu, sanitizers or hipRTC
	$(TOX) run-parallel --parallel-no-spinner -e ALL --skip-env '^(cuda|uc-gpu|ascend|dist)$$'

ascend-report: $(TOX) ## On an Ascend NPU: run every check and the benchmark, into ascend-report.txt
	$(PYTHON) -c "import torch, torch_npu; assert torch.npu.is_available(), 'this needs an NPU'"
	bash -o pipefail -c '$(TOX) run -e ascend --override "testenv:ascend.base_python=$$0" 2>&1 \
		| tee ascend-report.txt' "$$($(PYTHON) -c 'import sys; print(sys.executable)')"

dist: $(TOX) ## Build the sdists and wheels of all packages, in dist
	$(TOX) run --quiet -e dist

format: $(TOX) ## Format the Python and the C++
	$(TOX) run -e lint --notest
	.tox/lint/bin/ruff check --select I --fix .
	.tox/lint/bin/ruff format .
	git ls-files -z -co --exclude-standard '*.h' '*.cuh' '*.cpp' | xargs -0 .tox/lint/bin/clang-format -i

clean: ## Remove the environments
	rm -rf .venv .tox
