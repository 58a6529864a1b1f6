"""A run's logs, metrics and spans, and their exporters."""
