"""How each new version of the weights gets from the trainer to the engines."""
