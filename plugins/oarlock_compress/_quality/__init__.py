"""How far a model has drifted from the original: kinds of output, metrics, and their sampling error."""
