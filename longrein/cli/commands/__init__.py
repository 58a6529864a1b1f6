"""One file for each command, which parses its arguments, calls the work and prints the result.

A command imports its work only when it runs, so that `--help` and mistakes in arguments are answered at once.
"""
