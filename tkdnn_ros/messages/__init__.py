"""The node's topics and messages as CDR bytes, without ROS: the node and bag replay share them."""
