# The detector's obstacles in Nav2's local costmap. Merge this into your Nav2 parameter file. docs/objects.md explains it.
# The layer holds only the newest cloud, so it leaves no trails. It needs the package nonpersistent_voxel_layer.
local_costmap:
  local_costmap:
    ros__parameters:
      # Add your own layers, such as the lidar's. The inflation layer must come last: it also wipes the old marks.
      plugins: [object_layer, inflation_layer]
      object_layer:
        plugin: nav2_costmap_2d/NonPersistentVoxelLayer
        combination_method: 1  # the maximum, so that this layer never clears another's obstacles
        # Nav2 measures heights in odom, whose z drifts. The detector has left out the ground and the ceiling already,
        # so every limit here is 1 km away.
        max_obstacle_height: 1000.0
        origin_z: -1000.0
        z_resolution: 125.0
        z_voxels: 16
        mark_threshold: 0  # one voxel marks a cell
        observation_sources: objects
        objects:
          topic: /detector/obstacles
          data_type: PointCloud2
          sensor_frame: base_link  # ranges count from here, and without it from the origin of odom
          marking: true
          clearing: false
          min_obstacle_height: -1000.0
          max_obstacle_height: 1000.0
          obstacle_max_range: 8.0
          # Jazzy's controller then stops. Humble's only waits, while its smoother repeats the last command
          # for a second, so use the monitor too.
          expected_update_rate: 0.5  # in seconds: after so long a silence, the costmap is no longer current
