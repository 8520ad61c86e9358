"""What users ask for, turned into jobs for a loop, and the loop's tokens turned back into text."""
