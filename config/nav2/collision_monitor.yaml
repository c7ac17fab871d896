# Nav2's collision monitor, which slows and stops the robot for the detector's obstacles. docs/objects.md explains it.
# On Jazzy, merge this into your Nav2 parameter file. On Humble, start Nav2 with nav2_humble.launch.py, which reads it.
collision_monitor:
  ros__parameters:
    base_frame_id: base_link
    odom_frame_id: odom
    cmd_vel_in_topic: cmd_vel_smoothed
    cmd_vel_out_topic: cmd_vel
    transform_tolerance: 0.2
    source_timeout: 0.5  # the robot stops when the obstacles are older than this
    # Points in odom need no correction. With it, Humble's monitor would drive on whenever odometry is late.
    base_shift_correction: false
    # Both zones follow the commanded motion, so the robot can still turn away and back off. They are circles, since
    # Humble and Jazzy write a polygon differently. Make the radius 5 cm or more above your robot's.
    polygons: [stop, brake]
    # One step of 0.8 s, which stops the robot 0.75 m from an obstacle at 0.5 m/s: before a depth camera goes blind.
    stop:
      type: circle
      radius: 0.35
      action_type: approach
      time_before_collision: 0.1
      simulation_time_step: 0.8
    # Slows the robot, so that the circle stays 1.5 s from touching anything.
    brake:
      type: circle
      radius: 0.35
      action_type: approach
      time_before_collision: 1.5
      simulation_time_step: 0.1
    observation_sources: [objects]  # add your own, such as the lidar
    objects:
      type: pointcloud
      topic: /detector/obstacles
      # The detector has left out the ground and the ceiling already. On a ramp, an obstacle can be below base_link.
      min_height: -10.0
      max_height: 10.0
