"""From a segment's nodes to its steps. Nothing here needs a GPU, or the sizes of a run."""
