# The detector's objects in Nav2's local costmap, for a robot with no lidar. Merge this into your Nav2 parameter file.
# The layer holds only the newest objects, so it leaves no trails. It needs the package nonpersistent_voxel_layer.
local_costmap:
  local_costmap:
    ros__parameters:
      # Keep your own layers. object_layer goes before the inflation layer.
      plugins: [object_layer, inflation_layer]
      object_layer:
        plugin: nav2_costmap_2d/NonPersistentVoxelLayer
        combination_method: 1  # the maximum, so that this layer never clears another's obstacles
        max_obstacle_height: 2.0
        origin_z: 0.0
        z_resolution: 0.125
        z_voxels: 16
        mark_threshold: 0  # an outline is one voxel high
        observation_sources: objects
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
