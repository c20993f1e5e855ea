"""How the trainers that were started together find each other and their daemons."""
