<!-- The SO-101 and a 40 mm, 50 g cube. These bytes are part of the model digest. -->
<mujoco model="so101-push">
  <include file="so101.xml"/>
  <worldbody>
    <body name="cube" pos="0.22 0 0.02">
      <freejoint/>
      <!-- With priority, the cube's friction holds against the table instead of the larger of the two. -->
      <geom type="box" size="0.02 0.02 0.02" mass="0.05" friction="0.4 0.005 0.0001" priority="1"/>
    </body>
  </worldbody>
</mujoco>
