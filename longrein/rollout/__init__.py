"""Running episodes, forming them into groups, and bounding their staleness.

`scheduler` decides which groups start and which train next. `runner` gives each episode a slot and retries it after a
fault. `worker` carries out one attempt at an episode: it prepares the sandbox, runs the agent, and grades the result.
`online` and `replay` form groups from episodes that were run elsewhere, or earlier.
"""
