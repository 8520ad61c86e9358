"""The command line: a thin shell that imports torch only when a command runs."""
