"""Training the models that steering and evaluation use."""
