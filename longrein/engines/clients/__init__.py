"""HTTP clients for each API that an inference engine may speak."""
