"""`oarlock prune`: a model file in; a smaller, faster one and the evidence out."""
