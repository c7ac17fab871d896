"""Which frames form the next batch. No ROS and no CUDA."""
