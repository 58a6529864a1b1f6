"""The base classes of config tables and plugins, and storing a config without its secrets."""
