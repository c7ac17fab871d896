"""The files that make up a bag: MCAP, sqlite3 and ROS 1."""
