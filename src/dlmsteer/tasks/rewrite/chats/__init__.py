"""Chat models that draft and read: on this machine, or behind an endpoint."""
