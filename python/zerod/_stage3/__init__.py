"""Parameters whose values are somewhere else until an operator needs them."""
