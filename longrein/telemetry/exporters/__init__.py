"""The senders of metrics and spans to outside services, one service in each module."""
