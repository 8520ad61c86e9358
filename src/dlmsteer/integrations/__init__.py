"""Steering inside other libraries' loops."""
