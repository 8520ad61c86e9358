"""Recipes: whole comparisons, from corpus to report."""
