"""The versions of a policy's weights: their store, their deltas, and how they are exported."""
