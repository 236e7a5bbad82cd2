"""Reading a config, and checking it before any work starts."""
