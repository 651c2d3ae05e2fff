# `make` builds everything into build/. scripts/*.mk add test, bench, install and dist.

BUILD ?= build
TARGET ?=
CARGO ?= cargo
VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)

TARGET_FLAG := $(if $(TARGET),--target $(TARGET))
TARGET_DIR := $(or $(CARGO_TARGET_DIR),target)
BUILT := $(TARGET_DIR)/$(if $(TARGET),$(TARGET)/)
CORE_SOURCES := Cargo.toml Cargo.lock build.rs $(shell find src lib -type f)
RECORD_SOURCES := $(shell find tools/records -type f)

# For musl, rustc would put the C library inside.
ifneq ($(findstring musl,$(or $(TARGET),$(shell $(CC) -dumpmachine))),)
LIBRARY_ENVIRONMENT := RUSTFLAGS="$$RUSTFLAGS -Ctarget-feature=-crt-static"
endif

# All that makes a library what it is lies in its package.
cargo_library = $(LIBRARY_ENVIRONMENT) $(CARGO) rustc --lib --release $(TARGET_FLAG) --package $1 --crate-type $2

.PHONY: all libraries header clean
# Cargo uses every core.
.NOTPARALLEL: all libraries

all: libraries $(BUILD)/libkerf_inspect.so $(BUILD)/kerf

# The allocator alone, which is all that builds for musl.
libraries: $(addprefix $(BUILD)/,libkerf.so libkerf.so.0 libkerf.a)

$(BUILD)/libkerf.so: $(CORE_SOURCES)
	$(call cargo_library,kerf-shared,cdylib)
	install -D $(BUILT)release/libkerf.so $@

$(BUILD)/libkerf.so.0: $(BUILD)/libkerf.so
	ln -sf libkerf.so $@

$(BUILD)/libkerf_inspect.so: $(CORE_SOURCES) $(RECORD_SOURCES) $(shell find tools/inspect -type f)
	$(call cargo_library,kerf-inspect,cdylib)
	install -D $(BUILT)release/libkerf_inspect.so $@

$(BUILD)/libkerf.a: $(CORE_SOURCES) $(BUILD)/libkerf.so
	$(call cargo_library,kerf-archive,staticlib)
	CC="$(CC)" scripts/archive.sh $(BUILT)release/libkerf_archive.a $(BUILD)/libkerf.so $@

$(BUILD)/kerf: Cargo.toml Cargo.lock $(RECORD_SOURCES) $(shell find tools/cli lib/table -type f)
	$(CARGO) build --profile command $(TARGET_FLAG) --package kerf-cli --no-default-features
	install -D $(BUILT)command/kerf $@

header:
	BLESS=1 $(CARGO) test --package kerf-malloc --test header

clean:
	rm -rf $(BUILD) $(TARGET_DIR)

include scripts/*.mk
