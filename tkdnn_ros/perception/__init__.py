"""What follows from boxes, in numpy alone."""
