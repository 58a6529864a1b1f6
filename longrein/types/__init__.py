"""The records and errors that every part shares. Nothing here reads, writes or starts anything."""
