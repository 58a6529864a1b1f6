"""Stand-ins for a model, an engine and a trainer's ranks, for `longrein harness check`, tests and benchmarks."""
