"""The ROS 2 node: the only importer of rclpy and the message packages."""
