"""A step's gradient: how backward's results reach the daemons, and what a script sees of them."""
