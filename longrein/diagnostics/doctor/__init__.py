"""`longrein doctor`: what a run needs, and whether it is there. It needs no torch and fetches no weights."""
