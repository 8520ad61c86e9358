"""Reading and writing users' tables, and storing what the package makes."""
