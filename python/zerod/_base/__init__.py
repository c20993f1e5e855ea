"""What every other package may use: logging, locks, memory, the GPU and JSON."""
