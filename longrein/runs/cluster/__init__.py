"""A run's parts as Ray actors. Only `config` imports without Ray."""
