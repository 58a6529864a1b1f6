"""`python -m longrein`."""

from longrein.cli.main import main

main()
