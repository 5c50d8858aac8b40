"""Workloads, and measurements of the planner on them."""
