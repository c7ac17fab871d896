std_msgs/Header header
Detection3D[] detections
