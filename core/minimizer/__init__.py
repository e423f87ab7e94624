"""The trust-region loop, its evaluator, step strategies, rules and termination tests."""
