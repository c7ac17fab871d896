# Nav2's collision monitor, slowing and stopping the robot for the detector's objects. docs/robots.md explains it.
# The zones are circles, since Humble and Jazzy write a polygon's points differently. Fit their radii to your robot.
collision_monitor:
  ros__parameters:
    base_frame_id: base_link
    odom_frame_id: odom
    cmd_vel_in_topic: cmd_vel_smoothed
    cmd_vel_out_topic: cmd_vel
    transform_tolerance: 0.2
    source_timeout: 0.5  # when the objects are older than this, Jazzy stops the robot, but Humble drives on
    base_shift_correction: true
    polygons: [approach, slow]
    # Slows the robot so that it stays 1.2 s from touching a point. With points inside the circle, it cannot move at all.
    approach:
      type: circle
      radius: 0.4
      action_type: approach
      time_before_collision: 1.2
      simulation_time_step: 0.1
    slow:
      type: circle
      radius: 1.0
      action_type: slowdown
      slowdown_ratio: 0.5
    observation_sources: [objects]  # add your own, such as the lidar
    objects:
      type: pointcloud
      topic: /detector/obstacles
      min_height: -1.0  # an object that is ranged too far can lie under the ground
      max_height: 2.0
