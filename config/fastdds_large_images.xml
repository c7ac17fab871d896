<?xml version="1.0" encoding="UTF-8"?>
<!-- Room for large images in Fast DDS. Set it for the camera's driver: docs/cameras.md says how. -->
<dds xmlns="http://www.eprosima.com/XMLSchemas/fastRTPS_Profiles">
  <profiles>
    <transport_descriptors>
      <transport_descriptor>
        <transport_id>large_shared_memory</transport_id>
        <type>SHM</type>
        <maxMessageSize>33554432</maxMessageSize>
        <!-- 128 MiB, or about twenty 1080p frames. The default, 512 KiB, is a twelfth of one. -->
        <segment_size>134217728</segment_size>
        <!-- A frame travels in pieces of 64 KiB, and each takes a place in the receiver's queue. -->
        <port_queue_capacity>4096</port_queue_capacity>
      </transport_descriptor>
      <!-- Other machines stay in reach. -->
      <transport_descriptor>
        <transport_id>udp</transport_id>
        <type>UDPv4</type>
      </transport_descriptor>
    </transport_descriptors>

    <participant profile_name="large_images" is_default_profile="true">
      <rtps>
        <userTransports>
          <transport_id>large_shared_memory</transport_id>
          <transport_id>udp</transport_id>
        </userTransports>
        <useBuiltinTransports>false</useBuiltinTransports>
      </rtps>
    </participant>
  </profiles>
</dds>
