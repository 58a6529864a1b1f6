"""Running the recurrent layers of hybrid models over a tree of tokens, for the trainer and the built-in engine."""
