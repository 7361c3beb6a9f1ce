"""Reads torch objects, without importing torch before the user has."""
