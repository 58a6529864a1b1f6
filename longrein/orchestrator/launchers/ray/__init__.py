"""A run's parts as Ray actors. Only `config` can be imported without Ray."""
