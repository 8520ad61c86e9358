"""Did steering work, and what did it cost: judges, metrics and rating sheets."""
