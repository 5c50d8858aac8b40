"""Running a program on devices."""
