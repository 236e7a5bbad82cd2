"""`fleet_mode: ps`: servers hold the variables and the optimizer, and workers compute gradients."""
