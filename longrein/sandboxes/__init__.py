"""Sandboxes: isolated places where an agent, or the check of its work, runs commands.

A provider (`base.py`, `providers/`) starts a sandbox whose process 1 is the supervisor (`inside/`), and gives one byte
stream to it. A `SandboxChannel` multiplexes requests and connections over that stream, and `Sandbox` is what the rest
of Longrein sees of it. `SandboxFactory.open` joins these parts.
"""
