"""What the package needs from the machine: files, child processes, the heap and a Jetson's state."""
