"""What the backends that are written in torch share."""
