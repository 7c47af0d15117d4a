<launch>
  <arg name="colour" default="/camera/color/image_raw" doc="Topic of rgb8, bgr8, rgba8 or bgra8 images"/>
  <arg name="depth" default="/camera/aligned_depth_to_color/image_raw" doc="Topic of 16UC1 or 32FC1 depth, aligned to colour"/>
  <arg name="slop" default="0.016" doc="Seconds by which the stamps of a pair may differ"/>
  <arg name="max_age" default="0.5" doc="Seconds after which a frame is dropped; 0 accepts any age"/>
  <arg name="x" default="-1" doc="Left edge of the crop; negative centres it"/>
  <arg name="y" default="-1" doc="Top edge of the crop; negative centres it"/>
  <arg name="width" default="0" doc="Of the crop; 0 is the image's shorter side"/>
  <arg name="height" default="0" doc="Of the crop; 0 is the image's shorter side"/>
  <arg name="size" default="128" doc="Side of the model's images"/>
  <arg name="stream" default="colour" doc="colour or depth, for a model with one input"/>
  <arg name="threshold" default="-1" doc="Confidence below which the label is unknown; negative selects the model's"/>
  <arg name="host" default="127.0.0.1" doc="Of bitfold serve"/>
  <arg name="port" default="8642" doc="Of bitfold serve"/>
  <arg name="token_file" default="" doc="Absolute path of a copy of the server's token file"/>
  <arg name="timeout" default="2" doc="Seconds to wait for the server"/>
  <arg name="namespace" default="bitfold"/>

  <group ns="$(arg namespace)">
    <!-- Each node that follows gets this private parameter. -->
    <param name="~max_age" value="$(arg max_age)"/>

    <node pkg="bitfold_ros" type="node.py" name="crop_imgs" args="crop_imgs" output="screen" respawn="true" respawn_delay="5">
      <remap from="colour" to="$(arg colour)"/>
      <remap from="depth" to="$(arg depth)"/>
      <param name="slop" value="$(arg slop)"/>
      <param name="x" value="$(arg x)"/>
      <param name="y" value="$(arg y)"/>
      <param name="width" value="$(arg width)"/>
      <param name="height" value="$(arg height)"/>
    </node>

    <node pkg="bitfold_ros" type="node.py" name="recursive_median_filter" args="recursive_median_filter" output="screen" respawn="true" respawn_delay="5"/>

    <node pkg="bitfold_ros" type="node.py" name="pre_pro" args="pre_pro" output="screen" respawn="true" respawn_delay="5">
      <param name="size" value="$(arg size)"/>
    </node>

    <node pkg="bitfold_ros" type="node.py" name="inference_hw" args="inference_hw" output="screen" respawn="true" respawn_delay="5">
      <param name="stream" value="$(arg stream)"/>
      <param name="threshold" value="$(arg threshold)"/>
      <param name="host" value="$(arg host)" type="str"/>
      <param name="port" value="$(arg port)"/>
      <param name="token_file" value="$(arg token_file)" type="str"/>
      <param name="timeout" value="$(arg timeout)"/>
    </node>
  </group>
</launch>
