"""Opens a run, starts its engines, trainers and rollouts from a config, and drives the training loop."""
