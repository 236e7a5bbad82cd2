"""Training under a fixed mask: a weight and its moments stay in tiles, and all three products are sparse."""
