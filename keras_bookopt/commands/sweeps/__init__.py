"""`bookopt sweep`: trains the arms of a grid, and compares them."""
