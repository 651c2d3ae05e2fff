# The tests. docs/testing.md describes each target.

BUILD ?= build
WAYS ?= preloaded shared archive static
ONLY ?=
GLIBC ?= 2.17 2.28 2.39 2.41 latest
MACHINES ?= x86_64 aarch64
SOAK_SECONDS ?= 600
FUZZ_SECONDS ?= 600

C_TESTS := $(BUILD)/c-tests
C_TEST_FLAGS := -O1 -g -fPIC -fno-builtin -pthread -D_GNU_SOURCE -Iinclude -Wall -Wextra -Werror $(TEST_CFLAGS)
C_TEST_HEADERS := c-tests/test.h c-tests/portable.h c-tests/support/support.h include/kerf.h c-tests/toolbox.h include/kerf.hpp
C_TEST_SUPPORT := $(patsubst c-tests/%.c,$(C_TESTS)/objects/%.o,$(wildcard c-tests/support/*.c))
c_test_names = $(basename $(notdir $(wildcard $1/*.c $(if $(shell command -v $(CXX)),$1/*.cc))))
C_TEST_NAMES := $(call c_test_names,c-tests)
C_TEST_PLUGINS := $(patsubst %,$(C_TESTS)/%.so,$(call c_test_names,c-tests/plugin))
C_TEST_PROGRAMS := $(foreach way,preloaded $(filter-out glibc,$(WAYS)),$(C_TEST_NAMES:%=$(C_TESTS)/$(way)/%))
LINK_C_TEST = mkdir -p $(@D) && $(if $(wildcard c-tests/$*.cc),$(CXX),$(CC)) -pthread -o $@ $(filter %.o %.a,$^) -lm -ldl $(TEST_LDFLAGS)

test_platforms = @status=0; for platform in $1; do scripts/test/platform.sh $$platform "$(ONLY)" || status=1; done; exit $$status

.PHONY: test-crate test-glibc test-musl
.PHONY: test test-packages test-c test-policies test-header test-library test-rust test-apps test-aarch64 soak fuzz lint
.SECONDARY: $(C_TEST_SUPPORT) $(C_TEST_NAMES:%=$(C_TESTS)/objects/%.o)

test: all test-packages
	@$(MAKE) --no-print-directory test-header test-library test-rust test-crate test-c test-policies

test-packages:
	scripts/test/packages.sh g++ cmake gdb pkg-config valgrind chromium-headless-shell python3-prometheus-client

test-rust:
	cargo test --workspace

test-crate:
	scripts/test/crate.sh $(TARGET)

test-header:
	CC="$(CC)" CXX="$(CXX)" scripts/test/header.sh

test-library: $(BUILD)/libkerf.so
	scripts/test/library.sh $<

test-c: $(BUILD)/libkerf.so $(BUILD)/libkerf.so.0 $(BUILD)/libkerf.a
	@$(MAKE) --no-print-directory -s -j$$(nproc) $(addprefix -o ,$^) $(C_TEST_PROGRAMS) $(C_TEST_PLUGINS)
	scripts/test/c-tests.sh $(BUILD) "$(WAYS)" "$(ONLY)"

test-policies: $(BUILD)/libkerf_inspect.so $(C_TESTS)/preloaded/stress $(C_TESTS)/preloaded/fork_locks
	for policy in first next best worst segregated; do \
	  KERF_FIT=$$policy LD_PRELOAD=$(abspath $<) $(C_TESTS)/preloaded/stress body preloaded threads_trade_blocks || exit; \
	done
	for case in with_stdio_locks_held earliest_handler_waits_for_an_allocating_thread; do \
	  KERF_FIT=first LD_PRELOAD=$(abspath $<) $(C_TESTS)/preloaded/fork_locks body preloaded $$case || exit; \
	done

soak:
	STRESS_SECONDS=$(SOAK_SECONDS) STRESS_SEED=$${STRESS_SEED:-$$(date +%s)} TEST_TIMEOUT=$$(($(SOAK_SECONDS) + 120)) \
	  $(MAKE) --no-print-directory test-c WAYS=preloaded ONLY=' stress '

# The heap's memory is its own mappings, where a sanitizer has nothing to add to the model.
fuzz:
	cargo fuzz run --sanitizer none script -- -max_total_time=$(FUZZ_SECONDS) -max_len=1024 -len_control=0 -timeout=60

test-apps: build/libkerf.so
	scripts/test/apps.sh $< "$(ONLY)"

test-aarch64:
	$(call test_platforms,aarch64)

test-glibc:
	$(call test_platforms,$(GLIBC:%=glibc-%))

test-musl:
	$(call test_platforms,$(MACHINES:%=musl-%))

lint:
	scripts/test/lint.sh

$(C_TESTS)/objects/%.o: c-tests/%.c $(C_TEST_HEADERS)
	mkdir -p $(@D) && $(CC) -std=gnu17 $(C_TEST_FLAGS) -c -o $@ $<

$(C_TESTS)/objects/%.o: c-tests/%.cc $(C_TEST_HEADERS)
	mkdir -p $(@D) && $(CXX) -std=gnu++20 $(C_TEST_FLAGS) -Wno-missing-field-initializers -c -o $@ $<

$(C_TESTS)/%.so: c-tests/plugin/%.c
	mkdir -p $(@D) && $(CC) $(C_TEST_FLAGS) -shared -o $@ $< -ldl $(TEST_LDFLAGS)

$(C_TESTS)/%.so: c-tests/plugin/%.cc
	mkdir -p $(@D) && $(CXX) -std=gnu++20 $(C_TEST_FLAGS) -shared -o $@ $< -ldl $(TEST_LDFLAGS)

$(C_TESTS)/plugin.so: override TEST_LDFLAGS += -Wl,-z,initfirst
# The older kind of hash table, which kerf reads too.
$(C_TESTS)/counting_new.so: override TEST_LDFLAGS += -Wl,--hash-style=sysv

$(C_TESTS)/preloaded/%: $(C_TESTS)/objects/%.o $(C_TEST_SUPPORT)
	$(LINK_C_TEST)

# An absolute run path, as a setuid process ignores $ORIGIN.
$(C_TESTS)/shared/%: $(C_TESTS)/objects/%.o $(C_TEST_SUPPORT) | $(BUILD)/libkerf.so
	$(LINK_C_TEST) -L$(BUILD) -lkerf -Wl,-rpath,$(abspath $(BUILD))

# The linker then takes the operators from kerf, and only parts of the C++ library from its archive.
$(C_TESTS)/shared/operators: override TEST_LDFLAGS += -static-libstdc++

$(C_TESTS)/archive/%: $(C_TESTS)/objects/%.o $(C_TEST_SUPPORT) $(BUILD)/libkerf.a
	$(LINK_C_TEST)

# The linker warns of every mention of dlopen, which no static case calls.
$(C_TESTS)/static/%: $(C_TESTS)/objects/%.o $(C_TEST_SUPPORT) $(BUILD)/libkerf.a
	$(LINK_C_TEST) -static 2>$@.log || { cat $@.log; false; }
