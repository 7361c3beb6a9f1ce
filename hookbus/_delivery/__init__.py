"""Couriers and their supervision."""
