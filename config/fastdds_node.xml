<?xml version="1.0" encoding="UTF-8"?>
<!-- What the detector gives Fast DDS 2, unless the user has settings of their own: docs/cameras.md. -->
<dds xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <profiles>
    <transport_descriptors>
      <transport_descriptor>
        <transport_id>node_shared_memory</transport_id>
        <type>SHM</type>
        <!-- 16 MiB for what it sends: two annotated 1080p frames. A process that is killed leaves this behind. -->
        <segment_size>16777216</segment_size>
        <!-- A frame travels in pieces of 64 KiB, and each takes a place in the receiver's queue. -->
        <port_queue_capacity>4096</port_queue_capacity>
      </transport_descriptor>
      <transport_descriptor>
        <transport_id>node_udp</transport_id>
        <type>UDPv4</type>
      </transport_descriptor>
    </transport_descriptors>

    <participant profile_name="node" is_default_profile="true">
      <rtps>
        <userTransports>
          <transport_id>node_shared_memory</transport_id>
          <transport_id>node_udp</transport_id>
        </userTransports>
        <useBuiltinTransports>false</useBuiltinTransports>
      </rtps>
    </participant>

    <!-- A camera with no profile needs several rounds to deliver one frame. By default, each would wait 5 ms here. -->
    <data_reader profile_name="node_reader" is_default_profile="true">
      <times>
        <heartbeatResponseDelay>
          <sec>0</sec>
          <nanosec>0</nanosec>
        </heartbeatResponseDelay>
      </times>
    </data_reader>
  </profiles>
</dds>
