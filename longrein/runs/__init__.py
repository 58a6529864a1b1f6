"""Start the parts from a config."""
