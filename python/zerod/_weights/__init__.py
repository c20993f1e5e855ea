"""The trainer's copy of the weights: when each is fetched, kept, released or written."""
