"""Pipeline parallelism: cuts a loss function into stages, and has the planner plan each."""
