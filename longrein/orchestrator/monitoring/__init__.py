"""Connects a live run to metrics exporters, tracing and the stall watchdog."""
