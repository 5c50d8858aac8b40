"""Hardware, and the modelled time and memory of a program on it."""
