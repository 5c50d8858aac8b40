"""A traced function as a graph of ops, each described by a factor rule."""
