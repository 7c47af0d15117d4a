<?xml version="1.0"?>
<package format="3">
  <name>bitfold_ros2</name>
  <version>0.1.0</version>
  <description>Recognises objects in an RGB-D camera's topics, through bitfold's inference server.</description>
  <!-- ament requires an address, and the project has none. -->
  <maintainer email="nobody@example.invalid">bitfold</maintainer>
  <license>Apache-2.0</license>

  <buildtool_depend>ament_cmake</buildtool_depend>
  <exec_depend>python3-numpy</exec_depend>
  <exec_depend>rcl_interfaces</exec_depend>
  <exec_depend>rclpy</exec_depend>
  <exec_depend>sensor_msgs</exec_depend>
  <exec_depend>std_msgs</exec_depend>

  <export>
    <build_type>ament_cmake</build_type>
  </export>
</package>
