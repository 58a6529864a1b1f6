"""Digests of what a run's scores depend on, so that a later command can tell what has changed."""
