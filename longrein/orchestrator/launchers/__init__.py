"""Where a run's engines, trainers and rollout workers are started: on this machine, or on Ray."""
