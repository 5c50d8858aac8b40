"""Showing a program, and checking it against the compiler."""
