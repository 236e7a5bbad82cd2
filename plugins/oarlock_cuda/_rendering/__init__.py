"""From groups of nodes to CUDA C. Nothing here needs a GPU."""
