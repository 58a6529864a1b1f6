"""The work of each command that starts a run, as one coroutine in each file."""
