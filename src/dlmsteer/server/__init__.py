"""The HTTP server and its playground."""
