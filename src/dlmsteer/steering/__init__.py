"""The controls that act on a denoising loop."""
