"""Run episodes, form groups, bound staleness."""
