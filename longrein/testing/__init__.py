"""Scripted stand-ins for a model and an engine, used by `longrein harness check`, tests and benchmarks."""
