"""`generate --checked`: writing new texts under the checks of rewriting."""
