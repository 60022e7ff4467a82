# Seeded kills, and tests that take their time. They need root.

LONG_SUITES += test-crashes soak

BEHAVIOUR = $(CARGO) test --workspace --locked --test behaviour --

.PHONY: test-stall

test-crashes soak test-stall: tools

# 1,000 kills, and about a tenth as many more on a full disk and with power loss. MARCOT_TEST_SEED picks other moments.
test-crashes:
	MARCOT_TEST_KILLS=928 $(BEHAVIOUR) namespace::ordeals::a_kill_loses
	MARCOT_TEST_KILLS=72 $(BEHAVIOUR) vm::ordeals::a_vm
	MARCOT_TEST_KILLS=100 $(BEHAVIOUR) namespace::ordeals::a_kill_on
	MARCOT_TEST_KILLS=100 $(BEHAVIOUR) namespace::ordeals::power_loss

# Both backends side by side, for MARCOT_SOAK_MINUTES or else 30.
soak:
	$(BEHAVIOUR) --ignored --test-threads 2 ordeals::long_use

# It idles for an hour, so `make test-long` leaves it out.
test-stall:
	$(BEHAVIOUR) --ignored confinement::long_captures
