"""Matrix products as launches: which kernel, which packing, and how the work is cut."""
