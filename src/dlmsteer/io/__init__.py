"""Reading users' tables, and storing what the package makes."""
