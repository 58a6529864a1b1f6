"""Read a run folder: audit and export."""
