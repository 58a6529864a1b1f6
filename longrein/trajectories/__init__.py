"""The token tree of an episode, and the SQLite shards in which episodes and turns are stored."""
