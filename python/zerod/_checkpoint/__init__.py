"""What a trainer adds to a checkpoint, and the files that it writes itself."""
