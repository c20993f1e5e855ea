"""A model's parameters and buffers as a job's tensors, including those that have no memory."""
