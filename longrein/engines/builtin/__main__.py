"""What `BuiltinEngine.launch` starts."""

from longrein.engines.builtin.process import main

if __name__ == "__main__":
    main()
