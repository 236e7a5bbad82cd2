"""`oarlock prune`, `inspect` and `bench`: a model file in; a smaller, faster one and the evidence out."""
