"""Words, sentences, names and the small notations that users type."""
