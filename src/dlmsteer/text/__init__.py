"""Where the prose of a text is, and its sentences and words."""
