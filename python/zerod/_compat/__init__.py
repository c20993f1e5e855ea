"""DeepSpeed's names and habits, as a layer over the engine."""
