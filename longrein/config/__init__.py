"""The base classes of config tables and plugins, loading a config, and storing one without its secrets."""
