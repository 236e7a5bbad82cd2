"""What a phase's model is given and gives back, and the built-in ones."""
