"""From files to batches, a block of lines at a time."""
