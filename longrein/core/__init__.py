"""The shared records, errors and plugin lookup, and how processes and servers are owned."""
