"""The trainer: it takes groups of episodes, or examples, and gives new versions of the weights."""
