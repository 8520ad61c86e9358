"""What makes a pass fast: packed rows, the cache, and packed or int8 weights. Nothing here knows a family."""
