"""The optimizer's rule and groups, the learning-rate schedule and the loss scale."""
