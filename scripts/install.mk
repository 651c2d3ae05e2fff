# Installing and packaging. packaging/install.sh holds the list of files.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
DIST ?= $(BUILD)/dist

.PHONY: install uninstall dist test-install test-cargo test-readers
install uninstall dist: export VERSION := $(VERSION)
install uninstall dist: export BUILD := $(BUILD)
install uninstall: export PREFIX := $(PREFIX)
install uninstall: export LIBDIR := $(LIBDIR)

install: all
	packaging/install.sh install

uninstall:
	packaging/install.sh uninstall

dist: all
	packaging/dist.sh "$(DIST)"

test: test-install

test-install: all test-packages
	BUILD=$(BUILD) packaging/tests/installed.sh

# Not part of `make test`: it builds everything again, from the last commit.
test-cargo:
	packaging/tests/cargo.sh
	$(CARGO) package --workspace --allow-dirty --quiet --no-verify

# Not part of `make test`: Go's pprof opens what `kerf profile` writes.
test-readers: all
	$(CARGO) test --package kerf-cli --test command -- --ignored
