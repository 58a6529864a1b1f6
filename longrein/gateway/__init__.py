"""Wire protocols to turns."""
