"""The one way from a camera's image to results, which the node, `replay` and `detect` share. It has no ROS in it."""
