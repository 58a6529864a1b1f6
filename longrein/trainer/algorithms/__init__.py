"""Advantages and losses: pure functions that know nothing of backends."""
