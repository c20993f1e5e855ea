"""The optimizer as a script sees it: its state, its methods, and its updates in the trainers."""
