"""Who predicts: masked LMs, LLaDA and Dream behind one interface."""
