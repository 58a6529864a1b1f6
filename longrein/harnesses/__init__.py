"""How to start an agent."""
