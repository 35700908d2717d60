"""Holds this code to what each release stored, wrote and offered. `record` adds a release."""
