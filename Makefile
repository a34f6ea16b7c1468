# ARGS goes to the program that a target runs: make test ARGS=redirects, make bench ARGS=--help
ARGS ?=
# More proxies for `make bench`, separated by spaces: PEERS=predixy=/path/to/predixy
PEERS ?=

VENV := target/venv

.PHONY: run test test-all bench lint server

## Start a throwaway local cluster with a proxy before it.
run: server
	cargo run --release --locked -- demo $(ARGS)

## Run the tests. SLOTMUX_TEST_SERVER=/path/to/valkey-server picks the server.
test: server
	cargo test --locked -- $(ARGS)

## Also run the tests that need redis-py or several gigabytes of memory.
test-all: server $(VENV)/installed
	SLOTMUX_TEST_PYTHON="$(CURDIR)/$(VENV)/bin/python" cargo test --locked -- --include-ignored $(ARGS)

## Compare slotmux with twemproxy and PEERS. Takes about three minutes.
bench: server
	cargo bench --locked --bench compare -- $(addprefix --peer ,$(PEERS)) $(ARGS)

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
