"""Tasks, the suites that load them, and the verifiers that score an agent's attempt at one."""
