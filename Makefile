# ARGS goes to the program that a target runs: make test ARGS=redirects, make bench ARGS=--help
ARGS ?=
# More proxies for `make bench`, separated by spaces: PEERS=predixy=/path/to/predixy
PEERS ?=
# How long `make chaos` runs, and what decides its events and commands.
CHAOS_SECONDS ?= 600
CHAOS_SEED ?= 1

VENV := target/venv
RELEASED := SLOTMUX_TEST_RELEASED="$(CURDIR)/target/released/slotmux"
NODE_MODULES := tests/applications/node_modules/.package-lock.json

.PHONY: run test test-all test-newer-servers chaos bench deb lint server

## Start a throwaway local cluster with a proxy before it.
run: server
	cargo run --release --locked -- demo $(ARGS)

## Run the tests, and list those that cannot run here.
## SLOTMUX_TEST_SERVER=/path/to/valkey-server picks the server.
test: server
	scripts/test $(ARGS)

## Also run the tests that need gigabytes of memory or the programs that .ci/run installs.
test-all: server $(VENV)/installed $(NODE_MODULES)
	scripts/build-released
	SLOTMUX_TEST_PYTHON="$(CURDIR)/$(VENV)/bin/python" \
		$(RELEASED) scripts/test --include-ignored $(ARGS)

## Run the tests that depend on the server's version on Redis 8 and Valkey 9. Needs micromamba.
test-newer-servers:
	scripts/build-released
	$(RELEASED) scripts/test-newer-servers $(ARGS)

## Check the promises while nodes and proxies are killed, frozen, cut off and resharded.
chaos: server
	SLOTMUX_CHAOS_SECONDS=$(CHAOS_SECONDS) SLOTMUX_CHAOS_SEED=$(CHAOS_SEED) \
		cargo test --locked --test proxy -- --nocapture chaos::promises_hold

## Run the patterns, jobs, fixed-rate, speed, memory and hot-keys scenarios, beside twemproxy and PEERS.
## Takes about eight minutes. ARGS=--help lists the other scenarios.
bench: server
	cargo bench --locked --bench compare -- $(addprefix --peer ,$(PEERS)) $(ARGS)

## Build a Debian package in target/debian.
deb:
	scripts/build-deb

lint: $(VENV)/installed
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	$(VENV)/bin/ruff check --no-cache .
	$(VENV)/bin/ruff format --no-cache --check tests

server:
	@scripts/ensure-server

$(VENV)/installed: tests/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check --requirement $<
	touch $@

$(NODE_MODULES): tests/applications/package-lock.json
	npm ci --prefix tests/applications --no-audit --no-fund
