"""What holds a model and takes its gradient."""
