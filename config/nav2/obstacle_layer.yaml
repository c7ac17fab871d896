# The detector's obstacles in Nav2's own obstacle layer, for a robot with a lidar. Merge this into your Nav2 parameter file.
# A walker can leave a trail in this layer, so prefer nonpersistent_layer.yaml. docs/objects.md explains both.
local_costmap:
  local_costmap:
    ros__parameters:
      # Keep your own layers. object_layer goes before the inflation layer.
      plugins: [voxel_layer, object_layer, inflation_layer]
      object_layer:
        plugin: nav2_costmap_2d::ObstacleLayer
        combination_method: 1  # the maximum, so that this layer never clears another's obstacles
        # Nav2 measures heights in odom, whose z drifts. The detector has left out the ground and the ceiling already.
        min_obstacle_height: -1000.0
        max_obstacle_height: 1000.0
        observation_sources: objects eraser
        objects:
          topic: /detector/obstacles
          data_type: PointCloud2
          sensor_frame: base_link  # ranges count from here, and without it from the origin of odom
          marking: true
          clearing: false
          min_obstacle_height: -1000.0
          max_obstacle_height: 1000.0
          obstacle_max_range: 8.0
          expected_update_rate: 0.5  # in seconds: after so long a silence, the costmap is no longer current
        # Nav2 keeps a mark until a ray passes through it, so the lidar's rays wipe the trail of what moves.
        # The newest obstacles are marked again after each wipe.
        eraser:
          topic: /scan
          data_type: LaserScan
          marking: false
          clearing: true
          inf_is_valid: true  # a ray that hits nothing wipes too
          min_obstacle_height: -1000.0
          max_obstacle_height: 1000.0
          raytrace_max_range: 9.0
