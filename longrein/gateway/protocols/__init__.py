"""Each wire protocol, translated to and from the one message type."""
