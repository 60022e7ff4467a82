LONG_SUITES += test-restored

# CI restores between the steps of the tests that list GUESTS. This does so in every test that runs on vm.
test-restored:
	MARCOT_RESTORE_ALL=1 $(CARGO) test --workspace --locked --test behaviour -- restored::
