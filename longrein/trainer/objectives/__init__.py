"""What a training step loads and minimizes."""
