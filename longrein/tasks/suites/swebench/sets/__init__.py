"""One module for each set. Its `recognizes` knows the set's rows, and its `read` makes an `Instance` of one."""
