"""A run's parts as Ray actors. Start with `launcher.py`. Only `config`, `files` and `attempts` work without Ray."""
