"""Who predicts: masked LMs, LLaDA, Dream and trained denoisers behind one interface."""
