"""Sources -> arrays, their splits, and the scaling fitted to them."""
