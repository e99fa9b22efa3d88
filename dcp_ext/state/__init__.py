"""`TrainState`: models, optimizers and random number generators as state dicts."""
