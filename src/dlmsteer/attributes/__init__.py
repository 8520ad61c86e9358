"""What a style is: corpora, counts, scores, storage, built-ins and analysis."""
