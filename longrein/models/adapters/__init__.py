"""What differs between families of models, behind one class."""
