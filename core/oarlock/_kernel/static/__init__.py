"""Programs, and how they are prepared and run."""
