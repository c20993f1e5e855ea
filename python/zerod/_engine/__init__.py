"""The engine, which takes a trainer through its steps, saves and loads."""
