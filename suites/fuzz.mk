# Coverage-guided fuzzing of the parsers, as in `make fuzz FUZZ=spdy FUZZ_SECONDS=600`.

FUZZ ?= $(basename $(notdir $(wildcard fuzz/targets/*.rs)))
FUZZ_SECONDS ?= 60

.PHONY: fuzz

fuzz: ## Fuzz each parser for a minute
	@command -v c++ >/dev/null || { echo "make fuzz needs a C++ compiler: install g++" >&2; exit 1; }
	set -e; for target in $(FUZZ); do \
		CARGO=$(CARGO) fuzz/run build $$target; $(AS_ROOT) fuzz/run $$target $(FUZZ_SECONDS); \
	done
