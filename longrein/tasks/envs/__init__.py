"""Text environments, and the agent that plays them."""
