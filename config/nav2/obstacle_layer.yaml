# The detector's objects as a layer of Nav2's local costmap. Merge this into your Nav2 parameter file.
# docs/robots.md explains it.
local_costmap:
  local_costmap:
    ros__parameters:
      # Keep your own layers. object_layer goes before the inflation layer.
      plugins: [voxel_layer, object_layer, inflation_layer]
      object_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        combination_method: 1  # the maximum, so that this layer never clears another's obstacles
        min_obstacle_height: -1.0
        max_obstacle_height: 2.0
        observation_sources: objects eraser
        objects:
          topic: /detector/obstacles
          data_type: PointCloud2
          sensor_frame: base_link  # ranges count from here, and without it from the origin of odom
          marking: true
          clearing: false
          min_obstacle_height: -1.0  # an object that is ranged too far can lie under the ground
          max_obstacle_height: 2.0  # the default, 0, drops every point above the ground
          obstacle_max_range: 8.0
          expected_update_rate: 0.5  # in seconds: after so long a silence, the costmap is no longer current
        # Nav2 keeps a mark until a ray passes through it, so the lidar's rays wipe the trail of what moves.
        # The newest objects are marked again after each wipe. With no lidar, use nonpersistent_layer.yaml.
        eraser:
          topic: /scan
          data_type: LaserScan
          marking: false
          clearing: true
          inf_is_valid: true  # a ray that hits nothing wipes too
          min_obstacle_height: -1.0
          max_obstacle_height: 2.0
          raytrace_max_range: 9.0
