"""How ranks divide a model among themselves, and the collectives that this takes."""
