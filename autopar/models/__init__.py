"""Models for the command line to plan and train. They are private, and the planner knows nothing of them."""
