"""A trainer's or a reader's connection to its job, over the C++ client."""
