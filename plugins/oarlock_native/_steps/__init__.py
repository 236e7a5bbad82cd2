"""The steps other than products: which nodes each takes, and its launches."""
