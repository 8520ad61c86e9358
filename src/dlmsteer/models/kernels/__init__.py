"""What makes a forward pass fast: sequence packing, the KV cache, and packed or int8 weights."""
